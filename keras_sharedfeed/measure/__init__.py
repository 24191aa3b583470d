"""Counters, the throughput model, the tuning policy and the stall watchdog."""
