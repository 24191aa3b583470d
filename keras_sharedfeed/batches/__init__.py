"""This folder says what a batch is, how samples become one, and how it lies in shared memory."""
