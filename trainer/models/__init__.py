"""Describes models without torch: their families, units, blocks and parameters."""
