"""Saves, resumes and exports a run's state, which is keyed by global parameter name."""
