"""The run folder: its lock, atomic writes, records and their formats."""
