"""Measures held-out losses, during training and for `stagewise eval`."""
