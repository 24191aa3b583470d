"""The calls that take a script to several workers: `shard`, `distribute` and `serve`."""
