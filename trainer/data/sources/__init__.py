"""Finds the files of a source, in folders or on the hub."""
