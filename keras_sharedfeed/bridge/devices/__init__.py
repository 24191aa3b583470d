"""Knows where each backend runs its steps, how a batch gets there, and when a step ends."""
