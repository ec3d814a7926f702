"""This process's resident memory, as Linux counts it."""

from pathlib import Path


def status_bytes(field):
    """`VmRSS` is the size now, and `VmHWM` its peak. getrusage's peak includes the parent's."""
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])
