"""Human-readable durations, sizes and counts."""

_SECONDS_PER_MINUTE, _SECONDS_PER_HOUR, _SECONDS_PER_DAY = 60, 3600, 86_400


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that gives a value of at least 2."""
    seconds = max(seconds, 0)
    for unit, unit_s in (("days", _SECONDS_PER_DAY), ("h", _SECONDS_PER_HOUR), ("min", _SECONDS_PER_MINUTE)):
        if seconds >= 2 * unit_s:
            return f"{seconds // unit_s:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def format_size(byte_count: float) -> str:
    for unit, unit_bytes in (("TiB", 2**40), ("GiB", 2**30)):
        if byte_count >= unit_bytes:
            return f"{byte_count / unit_bytes:.1f} {unit}"
    return f"{byte_count / 2**20:.0f} MiB"


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
