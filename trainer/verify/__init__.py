"""Compares a mesh with one plain process."""
