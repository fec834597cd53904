"""Files that are slow to make, kept in the user's cache for later runs."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from moekit.bench.harness import machine


@contextlib.contextmanager
def building(kind: str, identity: object, suffix: str = "") -> Iterator[tuple[Path, Path | None]]:
    """Yields the path of a file or folder, and where to write it if it does not exist yet.

    `repr(identity)` must tell it from all others. It appears whole or not at all.
    """
    key = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    path = machine.cache_dir() / "models" / f"{kind}-{key}{suffix}"
    if path.exists():
        yield path, None
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        yield path, Path(scratch, path.name)
        os.replace(Path(scratch, path.name), path)
