"""Read-only tables for inference."""
