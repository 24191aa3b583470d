"""Sends a source and its transforms to a producer process, so that they behave alike there."""
