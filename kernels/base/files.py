"""Replacing a file without risk to the old one, and reading the system's own files."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def read_text(path: Path) -> str:
    """For /proc and /sys, which a sandbox may hide. What cannot be read is empty."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
