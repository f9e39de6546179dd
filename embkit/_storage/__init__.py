"""What a training table is made of: columns, an index over them, and pending gradients."""
