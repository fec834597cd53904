"""Checks the tensors of one call, and turns them into the native layer's arguments."""

from typing import Any, NamedTuple

import torch

from moekit.kernels._native import cpu_moe as _native
from moekit.kernels.base.torch import checks
from moekit.kernels.base.torch.checks import INTEGERS, address, check_cpu_tensor
from moekit.kernels.formats import DTYPE_CODES


class Call(NamedTuple):
    arguments: tuple[int, ...]
    out: torch.Tensor
    # What else the arguments point into.
    inputs: tuple[torch.Tensor, ...]


def check_out(x: torch.Tensor, out: torch.Tensor | None, accumulate: bool) -> None:
    if out is not None:
        check_cpu_tensor("out", out, (x.dtype,))
    checks.check_out(x, out, accumulate)


def bind(
    hidden_size: int,
    max_len: int,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    out: torch.Tensor | None,
    accumulate: bool,
) -> Call:
    check_cpu_tensor("x", x)
    check_cpu_tensor("expert_ids", ids, INTEGERS)
    check_cpu_tensor("routing_weights", weights)
    checks.check_expert_call(hidden_size, x, ids, weights)
    check_out(x, out, accumulate)
    x, ids, weights = (tensor.resolve_neg().contiguous() for tensor in (x, ids, weights))
    if out is None:
        out = torch.empty_like(x)
    else:
        torch.autograd.graph.increment_version(out)
    arguments = (
        address("x", x),
        address("out", out),
        DTYPE_CODES[x.dtype],
        x.numel() // hidden_size,
        ids.shape[-1],
        address("expert_ids", ids),
        ids.dtype is torch.int64,
        address("routing_weights", weights),
        DTYPE_CODES[weights.dtype],
        bool(accumulate),
        max_len,
    )
    return Call(arguments, out, (x, ids, weights))


class HostCall:
    """A layer bound to its tensors, as a C function that a CUDA stream can queue.

    `function(argument)` runs the layer on what the tensors then hold. It takes no GIL and makes no
    CUDA call. Keep this object alive while a call is queued or captured.
    """

    def __init__(self, packed: Any, call: Call, tiling: Any) -> None:
        self._held = packed, call
        self._native = _native.HostCall(packed.native, call.arguments, tiling)
        self.function: int = self._native.function()
        self.argument: int = self._native.argument()

    def check(self) -> None:
        """Raises the error of a call that failed since the last check. Its output was all NaN."""
        self._native.check()
