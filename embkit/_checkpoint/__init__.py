"""Checkpoints: safetensors segments under a JSON manifest. docs/checkpoints.md has the format."""
