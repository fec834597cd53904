"""What a call costs besides time: memory, and waits for the GPU."""

import warnings
from collections.abc import Callable

import torch

from moekit.bench.gpu_layer.problem import Step


def count_syncs(call: Callable[[], object]) -> int:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def _requested(which: str) -> int:
    # Not the allocated bytes, which depend on what blocks the allocator had at hand.
    return int(torch.cuda.memory_stats()[f"requested_bytes.all.{which}"])


def footprint(step: Step) -> dict[str, int]:
    """The peak is above the inputs and includes the results. What is kept excludes both."""
    before = _requested("current")
    y = step.forward()
    kept = _requested("current") - before - y.nbytes
    del y
    torch.cuda.reset_peak_memory_stats()
    syncs = count_syncs(step)
    return {"peak_bytes": _requested("peak") - before, "kept_bytes": kept, "syncs": syncs}
