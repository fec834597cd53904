"""The hardware's limits, as probes that are timed in turn with the implementations."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from moekit.bench.harness import machine
from moekit.bench.harness.devices import Device
from moekit.bench.harness.schema import COPY, READ, peak_name
from moekit.bench.harness.stats import Timing
from moekit.bench.harness.timing import TimedCall

if TYPE_CHECKING:
    from moekit.kernels import CpuPool

_CACHES_PER_BUFFER = 8
_MIN_BUFFER_BYTES = 256 * 2**20
_MAX_BUFFER_BYTES = 4 * 2**30


@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
    """One way to reach a ceiling. Each call does `work`, in the unit of `name` times seconds."""

    name: str
    work: float
    call: TimedCall


def calls(probes: Iterable[Probe]) -> dict[Any, TimedCall]:
    return {probe: probe.call for probe in probes}


def rates(timings: Mapping[Any, Timing]) -> dict[str, float]:
    """Picks the probes out of `measure`'s result. A ceiling is its best probe's median rate."""
    best: dict[str, float] = {}
    for probe, timing in timings.items():
        if isinstance(probe, Probe):
            rate = probe.work / timing.kernel_median
            best[probe.name] = max(rate, best.get(probe.name, 0.0))
    return best


def uncached_bytes(cache_bytes: int | None = None) -> int:
    """A size of which the cache can hold no useful share."""
    wanted = _CACHES_PER_BUFFER * (cache_bytes or machine.cpu_cache_bytes())
    return min(max(wanted, _MIN_BUFFER_BYTES), _MAX_BUFFER_BYTES)


def cpu_read(pool: "CpuPool") -> list[Probe]:
    # Imported here and below, so that timing a GPU does not need the native CPU module.
    from moekit.kernels.cpu_moe.ceilings import ReadProbe

    probe = ReadProbe(pool, uncached_bytes())
    return [
        Probe(READ, probe.nbytes / 1e9, TimedCall(functools.partial(probe, variant)))
        for variant in range(probe.variants)
    ]


def cpu_peak(pool: "CpuPool", isa: str, format: str) -> Probe:
    from moekit.kernels.cpu_moe.ceilings import peak_ops

    call = functools.partial(peak_ops, pool, isa, format)
    return Probe(peak_name(isa), call() / 1e12, TimedCall(call))


def copy(device: Device, nbytes: int | None = None) -> list[Probe]:
    """Copy bandwidth, counting the bytes read and the bytes written."""
    nbytes = nbytes or uncached_bytes(device.cache_bytes())
    source = torch.ones(nbytes // 4, device=device.device)
    target = torch.zeros_like(source)
    # A copy may go through memcpy or a copy engine, and an elementwise kernel is sometimes faster.
    copies = (lambda: target.copy_(source), lambda: torch.neg(source, out=target))
    return [Probe(COPY, 2 * source.nbytes / 1e9, TimedCall(call)) for call in copies]


def matmul(device: Device, dtype: torch.dtype, size: int = 8192) -> Probe:
    """The rate of a square matrix product. Random values draw the power that real ones do."""
    left, right, product = (
        torch.randn(size, size, dtype=dtype, device=device.device) for _ in range(3)
    )
    call = functools.partial(torch.mm, left, right.T, out=product)
    return Probe(peak_name(str(dtype).removeprefix("torch.")), 2 * size**3 / 1e12, TimedCall(call))
