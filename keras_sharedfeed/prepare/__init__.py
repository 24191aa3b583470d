"""Tools that go through a source once, before training: `write_shards` and `fit_transformer`."""
