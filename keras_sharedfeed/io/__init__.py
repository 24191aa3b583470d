"""Data at rest: tables, images, where they are stored, and the cache. The core needs none of it."""
