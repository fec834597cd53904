"""The back end for a layer that was moved off its GPU. It expands each expert at every call."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels.formats.gating import activate_fused
from moekit.kernels.gpu_experts._packing import dequantize
from moekit.kernels.gpu_experts._weights import Matrix, Weights


def declines(weights: Weights, x: Tensor) -> str | None:
    return None if x.is_cpu else "runs only on the CPU"


def _bias(matrix: Matrix, expert: int) -> Tensor | None:
    return None if matrix.bias is None else matrix.bias[expert]


def forward(
    weights: Weights, x: Tensor, expert_ids: Tensor, routing_weights: Tensor, out: Tensor
) -> None:
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert in expert_ids.unique().tolist():
        if 0 <= expert < weights.num_experts:
            token, choice = (expert_ids == expert).nonzero().T
            *inward, down = dequantize(weights, expert)
            pre = F.linear(x[token].float(), torch.cat(inward), _bias(weights.gate_up, expert))
            hidden = activate_fused(pre, weights.activation)
            share = F.linear(hidden, down, _bias(weights.down, expert))
            y.index_add_(0, token, share.float() * routing_weights[token, choice, None])
    out.copy_(y)
