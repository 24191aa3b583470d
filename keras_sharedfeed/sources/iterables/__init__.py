"""Anything iterable, as a stream: a DataLoader, or a dataset of torch, Hugging Face or Grain."""
