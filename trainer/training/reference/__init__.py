"""Computes a loss's reference or teacher once, before step 1, and keeps the results on disk."""
