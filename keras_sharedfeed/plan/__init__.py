"""Which samples and which random draws: arithmetic, with no I/O."""
