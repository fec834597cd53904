"""The formula of activations.def in torch, and its derivatives."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels.formats import ACTIVATIONS, Activation

# For each curve: the curve itself, `z * curve(z)`, and the backward pass of that.
_CURVES: dict[str, Any] = {
    "kSigmoid": (torch.sigmoid, F.silu, torch.ops.aten.silu_backward),
    "kNormalCdf": (torch.special.ndtr, F.gelu, torch.ops.aten.gelu_backward),
}
# Torch has one kernel for these values of (curve, scale, cubic), which is faster and rounds once.
_KERNELS: dict[tuple[Any, ...], Any] = {(curve, 1, 0): f[1:] for curve, f in _CURVES.items()}
_KERNELS["kSigmoid", math.sqrt(8 / math.pi), 0.044715] = [
    functools.partial(function, approximate="tanh") for function in _CURVES["kNormalCdf"][1:]
]
_FUSED = {name: _KERNELS.get(row[1:4]) for name, row in ACTIVATIONS.items()}


def activate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    row = ACTIVATIONS[activation]
    g, u = _operands(gate, up, row)
    if fused := _FUSED.get(activation):
        return fused[0](g) * u
    return g * _CURVES[row.curve][0](_factor(g, row) * g) * u


def derivatives(gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """Returns the derivatives of `activate` by the gate and by the up projection."""
    row = ACTIVATIONS[activation]
    g, u = _operands(gate, up, row)
    if fused := _FUSED.get(activation):
        by_gate, by_up = fused[1](u, g), fused[0](g)
    else:
        # With z = factor * g, `g * curve(z)` is `z * curve(z) / factor`.
        (_, function, backward), factor = _CURVES[row.curve], _factor(g, row)
        by_gate, by_up = backward(u, factor * g), function(factor * g) / factor
        if row.cubic:
            by_gate += 2 * row.scale * row.cubic * g / factor * (g * by_gate - u * by_up)
    if row.limit:
        return by_gate * (gate <= row.limit), by_up * (up.abs() <= row.limit)
    return by_gate, by_up


def _operands(gate: Tensor, up: Tensor, row: Activation) -> tuple[Tensor, Tensor]:
    if row.limit:
        gate, up = gate.clamp(max=row.limit), up.clamp(-row.limit, row.limit)
    return gate, up + row.up_offset if row.up_offset else up


def _factor(gate: Tensor, row: Activation) -> Tensor | float:
    return row.scale * (1 + row.cubic * gate * gate) if row.cubic else row.scale
