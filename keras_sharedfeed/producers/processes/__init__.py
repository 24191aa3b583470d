"""Producers as processes: dispatch, transport, supervision, and the program that they run."""
