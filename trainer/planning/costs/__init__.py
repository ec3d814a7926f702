"""What units, transfers and collectives take in time."""
