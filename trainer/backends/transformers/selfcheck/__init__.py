"""Tries a shrunken copy of a model, to find the fastest way to run it that is exact."""
