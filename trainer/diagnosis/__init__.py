"""Finds what slows a run: the evidence, the rules that read it, and the remedies."""
