"""Builds batches in producer processes and delivers them in order. Imports no framework."""
