"""Click logs: reading files, holding samples, and packing batches."""
