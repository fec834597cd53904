"""Searches a layer's tile sizes, one at a time, on the batches that each of them governs."""

import dataclasses
import itertools
from collections.abc import Mapping

from moekit.bench.cpu_moe.case import Batches, rotation
from moekit.bench.cpu_moe.layer import Layer
from moekit.bench.harness import display
from moekit.bench.harness.stats import Timing, speedup
from moekit.bench.harness.timing import Schedule, measure
from moekit.bench.harness.workload import Workload
from moekit.kernels.cpu_moe import Tiling

_COLUMNS = (32, 64, 128, 256, 512)
# Field -> the kind of batch that it is judged on, and the values to try.
SEARCH = {
    "n_block_up_gate": ("decode", _COLUMNS),
    "n_block_down": ("decode", (*_COLUMNS, 1024)),
    "k_block": ("prefill", (256, 512, 1024, 2048, 4096, 8192)),
    "m_block": ("prefill", (32, 64, 128, 256, 512)),
    "n_block_up_gate_prefill": ("prefill", _COLUMNS),
    "n_block_down_prefill": ("prefill", (*_COLUMNS, 1024)),
    "prefill_min_tokens": ("mixed", (2, 3, 5, 9, 17, 33)),
}
_PREFILL_TOKENS_PER_EXPERT = 32
# With skewed routing, this average leaves experts on both sides of every switch that is tried.
_MIXED_TOKENS_PER_EXPERT = 6
_MIN_GAIN = 1.02


def search(
    layer: Layer, workload: Workload, tokens: int, fixed: Mapping[str, int], schedule: Schedule
) -> Tiling:
    """Starts from the automatic sizes, and leaves those in `fixed` alone."""
    experts_per_choice = -(-workload.shape.num_experts // workload.shape.top_k)
    prefill_tokens = max(tokens, _PREFILL_TOKENS_PER_EXPERT * experts_per_choice)
    batches = {
        "decode": workload.batches(1, "uniform"),
        "prefill": workload.batches(prefill_tokens, "uniform"),
        "mixed": workload.batches(_MIXED_TOKENS_PER_EXPERT * experts_per_choice, "skewed"),
    }
    trial = Schedule(seconds=schedule.seconds / 2, rounds=2)
    best = Tiling(**fixed)
    for field, (kind, values) in SEARCH.items():
        if field in fixed:
            continue
        tilings = [dataclasses.replace(best, **{field: value}) for value in values]
        timings = _time(layer, tilings, batches[kind], trial, f"tuning {field}")
        fastest = min(tilings, key=lambda tiling: timings[tiling].median)
        # The fastest of many is partly the luckiest, so it is timed again.
        timings = _time(layer, [best, fastest], batches[kind], schedule, f"confirming {field}")
        gain = speedup(timings[fastest], over=timings[best])
        if gain.ratio >= _MIN_GAIN and (gain.interval is None or gain.interval[0] > 1):
            display.note(f"{field}={getattr(fastest, field)} is {gain.ratio:.2f} times as fast")
            best = fastest
    return best


def _time(
    layer: Layer, tilings: list[Tiling], batches: Batches, schedule: Schedule, label: str
) -> dict[Tiling, Timing]:
    cursor, threads = itertools.count(), layer.threads[0]
    calls = {t: rotation(layer.with_tiling(t), threads, batches, cursor) for t in tilings}
    return measure(calls, schedule, label=label)
