"""What a table can keep beyond its vectors. Each file is one `Feature`: see `base.py`."""
