"""The expert layer's forward and backward passes, over any back end's grouped GEMMs."""

import torch
from torch import Tensor

from moekit.kernels.formats import UNGATED
from moekit.kernels.gpu_moe import _routing, _ungated
from moekit.kernels.gpu_moe._backends import load_gemms
from moekit.kernels.gpu_moe._routing import Routing
from moekit.kernels.gpu_moe.cuda import _decode, _hopper_passes

# The narrowest matrix that every back end multiplies.
_MIN_WIDTH = 8


def forward(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert_ids: Tensor,
    activation: str,
    backend: str,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `y` and what `backward` needs: the pre-activations and the routing table."""
    if backend == "decode":
        y = _decode.forward(
            x, gate_up, down, weights, gate_up_bias, down_bias, expert_ids, activation
        )
        return y, x.new_empty(0, gate_up.shape[1]), x.new_empty(0, dtype=torch.int32)
    if backend == "hopper" and _hopper_passes.takes(down, expert_ids.numel(), activation):
        return _hopper_passes.forward(
            x, gate_up, down, weights, gate_up_bias, down_bias, expert_ids, activation, keep
        )
    routing = _routing.sort(expert_ids, down.shape[0])
    if routing.slots == 0:
        return x.new_empty(x.shape), x.new_empty(0, gate_up.shape[1]), routing.table
    gemms = load_gemms(backend)
    if activation == UNGATED:
        hidden, pre = _ungated.up(gemms, x, gate_up, gate_up_bias, routing, keep)
    else:
        hidden, pre = gemms.up(x, gate_up, gate_up_bias, routing, activation, keep)
    outputs = gemms.project(hidden, down, down_bias, routing, True)
    del hidden
    return _routing.combine(outputs, weights, routing), pre, routing.table


def backward(
    dy: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    down_bias: Tensor | None,
    pre: Tensor,
    table: Tensor,
    activation: str,
    backend: str,
    needs: list[bool],
) -> list[Tensor]:
    """Returns the gradients of those of `forward`'s first six arguments that `needs` marks.

    The experts' outputs were not kept: a routing weight's gradient, `dy . (down @ hidden)`, is also
    `(dy @ down) . hidden`, and this pass computes both of those anyway.
    """
    is_plain = backend == "hopper" and down_bias is None and not needs[4]
    if is_plain and _hopper_passes.takes(down, weights.numel(), activation):
        return _hopper_passes.backward(dy, x, gate_up, down, weights, pre, table, activation, needs)
    routing = Routing(table, weights.shape[0], weights.shape[1], down.shape[0])
    if routing.slots == 0:
        likes = x, gate_up, down, weights, gate_up[..., 0], down[..., 0]
        return [t.new_zeros(t.shape) for t, need in zip(likes, needs, strict=True) if need]
    gemms, dy = load_gemms(backend), dy.contiguous()
    dx = d_gate_up = d_down = d_gate_up_bias = d_down_bias = None
    d_pre, weighted, d_weights = (
        _ungated.activation_grad(gemms, dy, down, pre, weights, routing)
        if activation == UNGATED
        else gemms.activation_grad(dy, down, pre, weights, routing, activation)
    )
    if needs[2]:
        d_down = gemms.weight_grad(dy, weighted, routing, False)
    del weighted
    # Before the largest gradient exists, so that it and the unsummed dx are never both alive.
    if needs[0]:
        dx = _routing.combine(gemms.project(d_pre, gate_up, None, routing, False), None, routing)
    if needs[1]:
        d_gate_up = gemms.weight_grad(x, d_pre, routing, True)

    # A bias is a weight whose input is 1.
    if needs[4]:
        ones = x.new_ones(routing.num_tokens, _MIN_WIDTH)
        d_gate_up_bias = gemms.weight_grad(ones, d_pre, routing, False)[:, 0].contiguous()
    if needs[5]:
        scales = weights.flatten()[routing.order, None].to(x.dtype).repeat(1, _MIN_WIDTH)
        d_down_bias = gemms.weight_grad(dy, scales, routing, True)[:, 0].contiguous()
    if needs[3] and down_bias is not None:
        d_weights += _bias_dots(dy, down_bias, routing)
    grads = dx, d_gate_up, d_down, d_weights if needs[3] else None, d_gate_up_bias, d_down_bias
    return [grad for grad in grads if grad is not None]


def _bias_dots(dy: Tensor, down_bias: Tensor, routing: Routing) -> Tensor:
    """Returns [T,K]: the dot product of each slot's `dy` with its expert's bias, or zero."""
    experts = torch.searchsorted(routing.offsets[1:-1], routing.inverse, right=True)
    dots = (dy @ down_bias.T).gather(1, experts.view(-1, routing.top_k))
    return dots.masked_fill_(~routing.is_routed(), 0)
