"""Checkpoints for the ranks whose hosts do not see the folder. Rank 0 writes and reads for them."""
