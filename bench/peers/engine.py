"""What the CPU benchmark needs from an implementation of the expert layer."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from moekit import _machine
from moekit.bench.harness.runner import Unavailable
from moekit.bench.harness.workload import Batch, LayerWeights
from moekit.golden.compare import Tolerance
from moekit.golden.cpu_moe import layer_tolerance

Call = Callable[[], torch.Tensor]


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
    """A peer that does not fit is left out. Its own overheads are unknown, so a tenth is added."""
    try:
        _machine.require_memory(1.1 * nbytes, "it")
    except MemoryError as error:
        raise Unavailable(str(error).removeprefix("it ")) from None
