"""The kinds of source that a dataset reads, one file for each."""
