"""The table of back ends, and the choice among them."""

import functools
import importlib
from typing import Protocol, cast

from torch import Tensor

from moekit.kernels.gpu_experts._weights import Weights

# Each back end's module, in order of preference. Importing one must need neither nvcc nor Triton.
BACKENDS: dict[str, str] = {
    # Slow, and only for the CPU.
    "torch": "._torch",
    # For sm_90 alone.
    "hopper": ".cuda._hopper",
    # For sm_80 and later, in at most 99 KB of shared memory.
    "cuda": ".cuda._mma",
    # Needs no nvcc, and runs CPU tensors in Triton's interpreter.
    "triton": ".triton",
}


class Backend(Protocol):
    def declines(self, weights: Weights, x: Tensor) -> str | None:
        """Why it cannot run the call, as words that follow "the NAME back end"."""

    def forward(
        self, weights: Weights, x: Tensor, expert_ids: Tensor, routing_weights: Tensor, out: Tensor
    ) -> None:
        """Writes all of `out`, with no host sync, and with the same bits on every run.

        Every tensor is contiguous and not empty. `x` and `out` are [T,H], have one dtype, are
        aligned to 16 bytes, and do not overlap. The ids are int32 or int64 [T,K], and any outside
        0 to E-1 is skipped, whatever its weight. The routing weights are float32 or of `x`'s dtype.
        """


@functools.cache
def _load(module: str) -> Backend:
    return cast(Backend, importlib.import_module(module, __package__))


def choose(name: str | None, weights: Weights, x: Tensor) -> Backend:
    """Returns the back end `name`, or else the first that takes the call."""
    reasons = []
    for candidate in BACKENDS if name is None else (name,):
        backend = _load(BACKENDS[candidate])
        if not (reason := backend.declines(weights, x)):
            return backend
        reasons.append(f"the {candidate} back end {reason}")
    raise ValueError(f"cannot run these experts: {'; '.join(reasons)}")
