"""Lays out a step of examples as a prefix tree, in microbatches of any length."""
