"""Preparing data, and laying out its steps."""
