"""Which code paths this machine can run."""

import functools
import os
from typing import NamedTuple

from moekit.kernels.cpu_moe import _native


class IsaStatus(NamedTuple):
    name: str
    available: bool
    reason: str


def isa_report() -> list[IsaStatus]:
    """Every path, best first, with the reason why any cannot run here."""
    return [IsaStatus(name, not obstacle, obstacle) for name, obstacle in _native.paths()]


def available_isas() -> list[str]:
    """The paths that run here, best first."""
    return [status.name for status in isa_report() if status.available]


@functools.cache
def cpu_features() -> frozenset[str]:
    """The usable instruction sets, for ops that have kernels of their own."""
    features = {{"neon": "neon_dotprod"}.get(name, name) for name in available_isas()}
    if _native.has_avx512():
        features.add("avx512bw")
    return frozenset(features - {"scalar"})


def requested_isa(isa: str | None) -> str:
    """The argument, else MOEKIT_ISA, else an empty name, which stands for the best."""
    if isa is not None and not isinstance(isa, str):
        raise TypeError(f"isa must be a string, got {isa!r}")
    return isa or os.environ.get("MOEKIT_ISA", "")
