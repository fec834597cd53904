"""The activations in torch, and their derivatives."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels.formats import UNGATED, Activation, find_activation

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


def activate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """An activation that has no gate ignores `gate`."""
    if activation == UNGATED:
        return up.relu().square()
    row = find_activation(activation)
    g, u = _operands(gate, up, row)
    if fused := _fused(row):
        return fused[0](g) * u
    return _capped(g, row.gate_cap) * _CURVES[row.curve][0](_factor(g, row) * g) * u


def activate_fused(pre: Tensor, activation: str) -> Tensor:
    """The last axis holds the gate, if there is one, and then the up projection."""
    gate, up = (pre, pre) if activation == UNGATED else pre.chunk(2, dim=-1)
    return activate(gate, up, activation)


def derivatives(gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """Returns the derivatives of a gated activation by the gate and by the up projection."""
    row = find_activation(activation)
    g, u = _operands(gate, up, row)
    if fused := _fused(row):
        by_gate, by_up = fused[1](u, g), fused[0](g)
    elif row.gate_cap:
        share, capped = torch.sigmoid(row.scale * g), _capped(g, row.gate_cap)
        by_up = capped * share
        by_gate = (_cap_slope(g, row.gate_cap) * share + row.scale * by_up * (1 - share)) * u
    else:
        # With z = factor * g, `g * curve(z)` is `z * curve(z) / factor`.
        (_, function, backward), factor = _CURVES[row.curve], _factor(g, row)
        by_gate, by_up = backward(u, factor * g), function(factor * g) / factor
        if row.cubic:
            by_gate += 2 * row.scale * row.cubic * g / factor * (g * by_gate - u * by_up)
    if row.up_cap:
        by_up = by_up * _cap_slope(up, row.up_cap)
    if row.gate_limit:
        by_gate = by_gate * (gate <= row.gate_limit)
    return by_gate, by_up * (up.abs() <= row.limit) if row.limit else by_up


def _fused(row: Activation) -> Any:
    return None if row.gate_cap else _KERNELS.get((row.curve, row.scale, row.cubic))


def _operands(gate: Tensor, up: Tensor, row: Activation) -> tuple[Tensor, Tensor]:
    gate = gate.clamp(max=row.gate_limit) if row.gate_limit else gate
    up = _capped(up.clamp(-row.limit, row.limit) if row.limit else up, row.up_cap)
    return gate, up + row.up_offset if row.up_offset else up


def _capped(values: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(values / cap) if cap else values


def _cap_slope(values: Tensor, cap: float) -> Tensor:
    return 1 - torch.tanh(values / cap).square()


def _factor(gate: Tensor, row: Activation) -> Tensor | float:
    return row.scale * (1 + row.cubic * gate * gate) if row.cubic else row.scale
