"""This folder has what the benchmarks share. None of its modules is run as a program."""
