"""Reading the system's own files."""

from pathlib import Path


def read_text(path: Path) -> str:
    """For /proc and /sys, which a sandbox may hide. What cannot be read is empty."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
