"""Long or repeated runs, most of them under faults."""
