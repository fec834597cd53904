"""`moekit info MODEL`: what each format needs, whether it fits, and the speed to expect."""

import functools
import statistics
import timeit
from collections.abc import Iterator, Sequence

import psutil
import torch

from moekit._machine import available_memory, available_on_gpu, size
from moekit.kernels import CpuPool
from moekit.kernels.cpu_moe.ceilings import ReadProbe
from moekit.kernels.models import Estimate, Outline, estimates

# Fitted to the decoding in docs/performance/models.md: the time of Python and of the threads'
# barriers, and the shares of a plain read that the products and attention reach.
_FIXED_SECONDS, _WEIGHTS_SHARE, _CACHE_SHARE = 0.005, 0.75, 0.55
_PROBE_BYTES = 2 << 30  # Several times the largest cache.
_PROBE_ROUNDS = 5


def read_bandwidth(pool: CpuPool) -> float:
    """In bytes a second, by the fastest of the probe's patterns."""
    probe = ReadProbe(pool, min(_PROBE_BYTES, available_memory() // 4))
    reads = (functools.partial(probe, variant) for variant in range(probe.variants))
    times = (timeit.repeat(read, number=1, repeat=_PROBE_ROUNDS) for read in reads)
    return probe.nbytes / min(map(statistics.median, times))


def decode_speeds(estimate: Estimate, bandwidth: float) -> tuple[float, float]:
    """In tokens a second, from an empty context and at the full one."""
    first = _FIXED_SECONDS + estimate.token_bytes / (_WEIGHTS_SHARE * bandwidth)
    return 1 / first, 1 / (first + estimate.cache_bytes / (_CACHE_SHARE * bandwidth))


def describe(name: str, outline: Outline, context: int, pool: CpuPool) -> Iterator[str]:
    layers, model = outline.geometries, outline.skeleton
    yield (
        f"{name}: {model.num_parameters() / 1e9:.3g} billion parameters, with "
        f"{layers[0].num_experts} experts in each of {len(layers)} layers"
    )
    # A process that loads the model has imported what this one has.
    own = psutil.Process().memory_info().rss
    room, bandwidth = available_memory() + own, read_bandwidth(pool)
    yield (
        f"\nOn the CPU, with a context of {context} tokens. {size(room)} is available, and "
        f"{pool.threads} threads read {bandwidth / 1e9:.1f} GB/s."
    )

    def memory(each: Estimate) -> list[str]:
        return [size(own + each.host_bytes), "yes" if own + each.host_bytes <= room else "no"]

    def speeds(each: Estimate) -> list[str]:
        return [f"{speed:.1f}" for speed in decode_speeds(each, bandwidth)]

    on_cpu = estimates(outline, context, torch.device("cpu"))
    yield from _table(
        ["format", "dense_format", "memory", "fits", "tokens/s at first", f"at {context}"],
        [
            [each.format, each.dense_format or "exact", *memory(each), *speeds(each)]
            for each in on_cpu
        ],
    )
    if not outline.dense_format:
        yield "Dense layers in int4 need `moekit pack --calibration_text` to stay accurate."
    if torch.cuda.is_available():
        gpu = torch.device("cuda")
        free = available_on_gpu(gpu)
        yield (
            f'\nOn the {torch.cuda.get_device_name(gpu)}, with gpu_experts="auto". '
            f"{size(free)} of its memory is free."
        )
        rows = []
        for each in estimates(outline, context, gpu):
            host, fits = memory(each)
            on_gpu = [f"{each.gpu_share:.0%}", size(each.gpu_bytes)]
            rows.append([each.format, *on_gpu, host, fits if each.gpu_bytes <= free else "no"])
        yield from _table(["format", "experts on it", "its memory", "host memory", "fits"], rows)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
