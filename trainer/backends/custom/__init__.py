"""A user's own PyTorch modules."""
