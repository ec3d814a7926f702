"""Starts a job on several hosts, over ssh or through SLURM."""
