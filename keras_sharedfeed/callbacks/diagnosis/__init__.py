"""Says what limits a run, and what to change.

A `Case` has what was measured, the table in `rules` judges it, and `report` words the result.
"""
