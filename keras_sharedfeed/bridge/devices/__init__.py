"""Where each backend runs its steps, and how a batch gets there."""
