"""This folder decides which samples and which random draws a batch gets. It does no I/O."""
