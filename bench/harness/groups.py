"""Rounds float weights to the group formats, which otherwise come only from checkpoints.

These are the plainest quantisers, since a kernel's speed does not depend on the values.
"""

from typing import Any

import torch

from moekit._cli import UsageError
from moekit.bench.harness.workload import LayerWeights
from moekit.kernels.formats.group4 import (
    GROUP_SIZE,
    SCALE_BLOCK,
    Group4,
    Group4K,
    Group4Offset,
    Group4Zero,
    GroupMatrix,
)

_LARGEST_MULTIPLE = 63


def grouped_experts(layer: LayerWeights, format: str) -> list[list[GroupMatrix]]:
    """Each expert's gate, up and down."""
    hidden, width = layer.shape.hidden_size, layer.shape.intermediate_size
    if hidden % GROUP_SIZE or width % GROUP_SIZE:
        raise UsageError(f"{format} needs H and I to be multiples of {GROUP_SIZE}")
    gate_up, down = (_quantize(rows, format) for rows in (layer.gate_up_rows, layer.down_rows))
    return [
        [_rows(gate_up, gate, width), _rows(gate_up, up, width), _rows(down, first, hidden)]
        for gate, up, first in layer.starts
    ]


def _rows(matrix: GroupMatrix, first: int, count: int) -> GroupMatrix:
    parts: Any = (p[first : first + count] if torch.is_tensor(p) else p for p in matrix)
    return type(matrix)(*parts)


def _quantize(weights: torch.Tensor, format: str) -> GroupMatrix:
    groups = weights.float().unflatten(1, (-1, GROUP_SIZE))

    def codes(scales: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        steps = (groups - offsets[..., None]).div_(scales[..., None]).nan_to_num_()
        pairs = steps.round_().clamp_(0, 15).byte().view(len(groups), -1, 2)
        return pairs[..., 0] | pairs[..., 1] << 4

    low, high = groups.amin(-1).clamp_(max=0), groups.amax(-1).clamp_(min=0)
    scales = ((high - low) / 15).half()
    if format == "group4_offset":
        return Group4Offset(codes(scales, low), scales, low.half())
    if format == "group4_zero":
        zeros = (-low / scales).nan_to_num_().round_().clamp_(0, 15)
        return Group4Zero(codes(scales, -zeros * scales), scales, zeros.byte())
    if format == "group4_k":
        wanted, per_block = torch.stack([scales.float(), low], -1), SCALE_BLOCK // GROUP_SIZE
        largest = torch.stack([block.abs().amax(1) for block in wanted.split(per_block, 1)], 1)
        units = (largest * torch.tensor([1, -1]) / _LARGEST_MULTIPLE).half()
        each = units.repeat_interleave(per_block, 1)[:, : groups.shape[1]]
        multiples = (wanted / each).nan_to_num_().round_().clamp_(0, _LARGEST_MULTIPLE)
        return Group4K(codes(*(multiples * each).unbind(-1)), multiples.byte(), units)
    # The value of the largest magnitude gets code 0.
    scales = (torch.where(high > -low, high, low) / -8).half()
    step = 16 if format == "group4_wide" else 1
    return Group4(codes(scales, -8 * scales), scales / step, range(-8 * step, 8 * step, step))
