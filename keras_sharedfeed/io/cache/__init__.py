"""`cache`: samples that are computed once, and kept in memory or on a disk."""
