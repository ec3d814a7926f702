"""Writes a checkpoint as a folder that other tools load."""
