"""Memory usage of processes."""

from pathlib import Path


def get_peak_rss_mib(pid: int) -> float:
    """Return the peak resident set size of the running Linux process `pid`."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024
