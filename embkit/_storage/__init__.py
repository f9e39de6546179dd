"""Where a training table's rows live, and the step that changes them. Start at `store.py`."""
