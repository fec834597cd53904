"""Experts as plain tensors for `moe_experts`: those that are not quantised, and for gradients."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from moekit.kernels.gpu_experts import GpuExperts
from moekit.kernels.gpu_moe import moe_experts

TENSORS = ("gate_up", "down", "gate_up_bias", "down_bias")


def stack(
    triples: Iterable[Sequence[Any]],
    count: int,
    biases: Sequence[Any] | None,
    dtype: torch.dtype,
    device: torch.device,
) -> list[Any]:
    """`TENSORS`, from `count` triples and a triple of biases. A gate may be None."""
    tensors: list[Any] = []
    for slot, triple in enumerate(triples):
        *inward, down = (matrix for matrix in triple if matrix is not None)
        if not tensors:
            shapes = (len(inward) * down.shape[1], down.shape[0]), down.shape
            tensors = [torch.empty(count, *shape, dtype=dtype, device=device) for shape in shapes]
        for target, matrix in zip(tensors[0][slot].chunk(len(inward)), inward, strict=True):
            target.copy_(matrix)
        tensors[1][slot].copy_(down)
    if biases is None:
        return [*tensors, None, None]
    *inward, down = (bias.to(device, dtype) for bias in biases if bias is not None)
    return [*tensors, torch.cat(inward, 1), down]


def run(tensors: Sequence[Any], activation: str, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    gate_up, down, gate_up_bias, down_bias = tensors
    return moe_experts(
        *(x.to(down.dtype), gate_up, down, ids, weights),
        activation=activation,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
    ).to(x.dtype)


class WithGradient(torch.autograd.Function):
    """Runs quantised experts. The backward pass expands them, so it holds one layer at a time."""

    @staticmethod
    def forward(ctx: Any, layer: GpuExperts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(x, ids, weights)
        return layer(x, ids, weights)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        layer, (x, ids, weights) = ctx.layer, ctx.saved_tensors
        triples, biases = map(layer.dequantize, range(layer.num_experts)), layer.biases
        by_part = [biases.get(f"{part}_bias") for part in ("gate", "up", "down")]
        tensors = stack(triples, layer.num_experts, by_part if biases else None, x.dtype, x.device)
        inputs = [t if t.requires_grad else t.detach().requires_grad_() for t in (x, weights)]
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that the gradient of x leaves out the path through the router.
            x, weights = (tensor.view_as(tensor) for tensor in inputs)
            y = run(tensors, layer.activation, x, ids, weights)
        dx, dweights = torch.autograd.grad(y, (x, weights), dy, create_graph=again)
        return None, dx, None, dweights
