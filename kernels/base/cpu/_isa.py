"""Which code paths this machine can run."""

import functools
import os
from typing import Any, NamedTuple

from moekit.kernels._native import base as _native


class IsaStatus(NamedTuple):
    name: str
    available: bool
    reason: str


def isa_report() -> list[IsaStatus]:
    """Every path, best first, with the reason why any cannot run here."""
    return [IsaStatus(i.name, not i.obstacle, i.obstacle) for i in _native.instruction_sets()]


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


def find_isa(isa: str | None = None) -> Any:
    """The native instruction set that an op runs on: `isa`, else MOEKIT_ISA, else the best."""
    if isa is not None and not isinstance(isa, str):
        raise TypeError(f"isa must be a string, got {isa!r}")
    return _native.find_isa(isa or os.environ.get("MOEKIT_ISA", ""))
