"""What the CPU benchmark needs from an implementation of the expert layer."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from moekit.bench.harness import display, machine
from moekit.bench.harness.workload import Batch, LayerWeights
from moekit.golden.compare import Tolerance
from moekit.golden.cpu_moe import layer_tolerance

Call = Callable[[], torch.Tensor]


class Unavailable(Exception):
    """The peer cannot run here. The message says why, and what to do about it."""


@dataclasses.dataclass(frozen=True)
class Setup:
    layers: Sequence[LayerWeights]
    format: str
    threads: Sequence[int]
    max_tokens: int

    def tolerance(self, format: str, margin: float = 1.0) -> Tolerance:
        """What a format of that width may differ by from the original weights' result."""
        width = self.layers[0].shape.narrowest
        limit = layer_tolerance(format, "bfloat16", against="original", width=width)
        return dataclasses.replace(limit, row=margin * limit.row, element=margin * limit.element)


class Engine(abc.ABC):
    """One implementation with one weight format, holding its own copy of every layer."""

    threads: Sequence[int]
    expert_nbytes: float
    tolerance: Tolerance
    isa: str | None = None
    # Larger batches are left to another variant of the same implementation.
    max_tokens: float = math.inf

    @abc.abstractmethod
    def prepare(self, layer: int, batch: Batch, threads: int) -> Call:
        """Converts the inputs to the types this engine likes best, and returns the call to time."""

    def turn(self, threads: int) -> AbstractContextManager[object]:
        """Surrounds each run of calls, to set the thread count and to park threads afterwards."""
        return nullcontext()

    def dequantized(self, layer: int) -> Callable[[int], Sequence[torch.Tensor]] | None:
        """The weights that the engine really computes with, if it can tell."""
        return None

    def details(self, threads: int) -> dict[str, Any]:
        """Further keys for this engine's records."""
        return {}


# Variant name -> the function that builds it. A peer is a function from a Setup to its variants.
Variants = dict[str, Callable[[], Engine]]


def poisoned_like(x: torch.Tensor) -> torch.Tensor:
    """An output buffer in which an unwritten element fails the check."""
    return torch.full_like(x, math.nan)


def require_memory(nbytes: float) -> None:
    available = machine.available_memory_bytes()
    if nbytes > 0.9 * available:
        raise Unavailable(f"needs {display.size(nbytes)} of memory, has {display.size(available)}")
