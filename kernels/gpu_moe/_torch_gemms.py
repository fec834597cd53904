"""The grouped GEMMs as a loop over experts, for the CPU. `_backends.Gemms` describes each."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels.formats.gating import activate, derivatives
from moekit.kernels.gpu_moe._routing import Routing


def _groups(routing: Routing) -> Iterator[tuple[int, slice]]:
    for expert, (start, end) in enumerate(itertools.pairwise(routing.offsets.tolist())):
        if end > start:
            yield expert, slice(start, end)


def up(
    x: Tensor, gate_up: Tensor, bias: Tensor | None, routing: Routing, activation: str, keep: bool
) -> tuple[Tensor, Tensor]:
    width, tokens = gate_up.shape[1], routing.tokens
    hidden = x.new_empty(routing.slots, width // 2)
    pre = x.new_zeros(routing.slots if keep else 0, width)
    for expert, rows in _groups(routing):
        product = F.linear(x[tokens[rows]], gate_up[expert], None if bias is None else bias[expert])
        gate, up = product.float().chunk(2, dim=-1)
        hidden[rows] = activate(gate, up, activation)
        if keep:
            pre[rows] = product
    return hidden, pre


def project(
    inputs: Tensor, weights: Tensor, bias: Tensor | None, routing: Routing, transpose: bool
) -> Tensor:
    weights = weights if transpose else weights.mT
    result = inputs.new_empty(routing.slots, weights.shape[1])
    for expert, rows in _groups(routing):
        result[rows] = F.linear(
            inputs[rows], weights[expert], None if bias is None else bias[expert]
        )
    return result


def activation_grad(
    dy: Tensor, down: Tensor, pre: Tensor, weights: Tensor, routing: Routing, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    d_pre, weighted = torch.empty_like(pre), pre.new_empty(routing.slots, down.shape[2])
    d_weights = weights.new_zeros(routing.slots, dtype=torch.float32)
    for expert, rows in _groups(routing):
        slots, (gate, up) = routing.order[rows], pre[rows].float().chunk(2, dim=-1)
        scale = weights.flatten()[slots, None].float()
        d_hidden = (dy[routing.tokens[rows]] @ down[expert]).float()
        hidden = activate(gate, up, activation)
        d_weights[slots] = (d_hidden * hidden).sum(-1)
        weighted[rows] = scale * hidden
        slopes = derivatives(gate, up, activation)
        d_pre[rows] = torch.cat([scale * d_hidden * slope for slope in slopes], dim=-1)
    return d_pre, weighted, d_weights.view(weights.shape).to(weights.dtype)


def weight_grad(by_token: Tensor, by_row: Tensor, routing: Routing, transpose: bool) -> Tensor:
    sizes = by_token.shape[1], by_row.shape[1]
    result = by_row.new_zeros(routing.num_experts, *(sizes[::-1] if transpose else sizes))
    for expert, rows in _groups(routing):
        left, right = by_token[routing.tokens[rows]], by_row[rows]
        result[expert] = right.T @ left if transpose else left.T @ right
    return result
