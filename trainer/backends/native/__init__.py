"""Stagewise's own families, whether built in or imported."""
