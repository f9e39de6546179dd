"""Eviction policies, one to a file. `base.py` says what a policy may override."""
