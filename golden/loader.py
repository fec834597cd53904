"""Gives tests their goldens: from runfiles under Bazel, made on demand under plain pytest."""

import atexit
import functools
import os
import tempfile
from pathlib import Path
from typing import Any

from moekit.golden import registry, store
from moekit.golden.arrays import Array


def load(family: str, case: str) -> store.Golden:
    """Reads a named case. The arrays are the caller's own to change."""
    runfiles = os.environ.get("TEST_SRCDIR")
    if runfiles is None:
        return store.read_case(_generated(family, case))
    # Generating here instead would hide a case that has no genrule.
    folder = Path(runfiles, "moekit", "golden", family, "data", case)
    if not (folder / store.MANIFEST).exists():
        raise FileNotFoundError(f"add //golden/{family}:{case} to this test's data")
    return store.read_case(folder)


def to_torch(array: Array) -> Any:
    """Returns a tensor on the same memory. Unlike `torch.from_numpy`, it takes bf16 and fp8."""
    import torch

    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


@functools.cache
def _generated(family: str, case: str) -> Path:
    folder = tempfile.TemporaryDirectory(prefix="moekit-golden-")
    atexit.register(folder.cleanup)
    store.write_case(registry.find_case(family, case), Path(folder.name))
    return Path(folder.name)
