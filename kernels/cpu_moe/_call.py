"""Checks the tensors of one call, and turns them into the native layer's arguments."""

from typing import Any, NamedTuple

import torch

from moekit.kernels._native import cpu_moe as _native
from moekit.kernels.base.torch.checks import INTEGERS, address, check_cpu_tensor, check_shape
from moekit.kernels.formats import DTYPE_CODES


class Call(NamedTuple):
    arguments: tuple[int, ...]
    out: torch.Tensor
    # What else the arguments point into.
    inputs: tuple[torch.Tensor, ...]


def check_out(x: torch.Tensor, out: torch.Tensor | None, accumulate: bool) -> None:
    if out is not None:
        check_cpu_tensor("out", out, (x.dtype,))
        check_shape("out", out, x.shape)
        if not out.is_contiguous():
            raise ValueError("out must be contiguous")
        if out.requires_grad and out.is_leaf and torch.is_grad_enabled():
            raise ValueError("out must not be a leaf that requires a gradient")
    elif accumulate:
        raise ValueError("accumulate needs out")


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
    x_shape, ids_shape = x.shape, ids.shape
    if not x_shape or x_shape[-1] != hidden_size:
        raise ValueError(f"x must have shape [..., {hidden_size}], got {list(x_shape)}")
    if not ids_shape or tuple(ids_shape)[:-1] != tuple(x_shape)[:-1]:
        expected = ", ".join([*map(str, x_shape[:-1]), "K"])
        raise ValueError(f"expert_ids must have shape [{expected}], got {list(ids_shape)}")
    check_shape("routing_weights", weights, ids_shape)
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
        ids_shape[-1],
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
