"""Handing batches over in order. `Pipeline` is the API for everything after this folder."""
