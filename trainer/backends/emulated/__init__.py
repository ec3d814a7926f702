"""Layers that wait instead of computing."""
