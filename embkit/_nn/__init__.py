"""The training modules, and their place in the autograd graph."""
