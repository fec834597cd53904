"""The expert layer as PyTorch models write it. Each takes the arguments of `moe_experts`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _swiglu(pre: Tensor) -> Tensor:
    gate, up = pre.chunk(2, dim=-1)
    return F.silu(gate) * up


def masked(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """A mask for each expert, and three waits for the GPU."""
    y = torch.zeros_like(x)
    # Unbound, the experts' gradients are stacked once instead of each being padded to full size.
    for expert, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        mask = ids == expert
        if mask.any():
            tokens = mask.nonzero()[:, 0]
            output = F.linear(_swiglu(F.linear(x[tokens], first)), second)
            y.index_add_(0, tokens, output * weights[mask][:, None])
    return y


class _Permute(torch.autograd.Function):
    """`x[order // copies]`. Its gradient is a gather too, much faster than indexing's scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return x.index_select(0, order // copies if copies > 1 else order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        grad = grad.index_select(0, ctx.saved_tensors[0])
        if ctx.copies > 1:
            grad = grad.unflatten(0, (-1, ctx.copies)).sum(1)
        return grad, None, None, None


def sort(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the order, its inverse and where each expert's rows end, with no wait."""
    keys, order = ids.flatten().sort(stable=True)
    inverse = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=ids.device))
    experts = torch.arange(num_experts, device=ids.device)
    return order, inverse, torch.searchsorted(keys, experts, right=True, out_int32=True)


def gather(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    rows: Tensor = _Permute.apply(x, order, inverse, len(order) // len(x))
    return rows


def combine(rows: Tensor, weights: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    terms: Tensor = _Permute.apply(rows, inverse, order, 1) * weights.reshape(-1, 1)
    return terms if weights.shape[1] == 1 else terms.unflatten(0, weights.shape).sum(1)


def sorted_loop(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """One wait, for the counts, and then a slice for each expert."""
    order, inverse, ends = sort(ids, len(down))
    groups = gather(x, order, inverse).split(ends.diff(prepend=ends.new_zeros(1)).tolist())
    outputs = [
        F.linear(_swiglu(F.linear(rows, first)), second)
        for rows, first, second in zip(groups, gate_up.unbind(), down.unbind(), strict=True)
        if len(rows)
    ]
    return combine(torch.cat(outputs), weights, order, inverse)


def grouped_mm(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    order, inverse, ends = sort(ids, len(down))
    hidden = _swiglu(F.grouped_mm(gather(x, order, inverse), gate_up.mT, offs=ends))
    return combine(F.grouped_mm(hidden, down.mT, offs=ends), weights, order, inverse)
