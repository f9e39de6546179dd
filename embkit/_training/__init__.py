"""Training and evaluating whole models."""
