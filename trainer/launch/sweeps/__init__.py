"""Runs and plans the jobs of a Hydra multirun."""
