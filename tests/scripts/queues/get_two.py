"""Prints one batch, and then waits for another."""

from queue_client import connect

shared = connect()
print(shared.get())
shared.get()
