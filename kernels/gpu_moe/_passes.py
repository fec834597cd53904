"""The expert layer's forward and backward passes, over any back end's grouped GEMMs."""

import functools
import importlib
from collections.abc import Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

from moekit.kernels.gpu_moe import _library, _routing
from moekit.kernels.gpu_moe._library import ACTIVATIONS, DTYPES, address, dense
from moekit.kernels.gpu_moe._routing import Routing

# The narrowest matrix that every back end multiplies.
_MIN_WIDTH = 8


class Gemms(Protocol):
    """A back end. Results have a row per slot, sorted; rows of no expert hold anything."""

    def up(
        self,
        x: Tensor,
        gate_up: Tensor,
        bias: Tensor | None,
        routing: Routing,
        activation: str,
        keep: bool,
    ) -> tuple[Tensor, Tensor]:
        """Returns the activations and, if `keep`, the pre-activations in the back end's layout."""

    def project(
        self,
        inputs: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        routing: Routing,
        transpose: bool,
    ) -> Tensor:
        """Multiplies each row by its expert's matrix, or by its transpose."""

    def activation_grad(
        self,
        dy: Tensor,
        down: Tensor,
        pre: Tensor,
        weights: Tensor,
        routing: Routing,
        activation: str,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gradient of `pre`, the weighted activations and the gradient of `weights`."""

    def weight_grad(
        self, by_token: Tensor, by_row: Tensor, routing: Routing, transpose: bool
    ) -> Tensor:
        """Returns `by_token[tokens].T @ by_row` over each expert's rows, or its transpose."""


@functools.cache
def _gemms(backend: str) -> Gemms:
    # Imported on first use, so that the CPU needs no Triton.
    return cast(Gemms, importlib.import_module(f"moekit.kernels.gpu_moe._{backend}_gemms"))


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
    routing = _routing.sort(expert_ids, down.shape[0])
    if routing.slots == 0:
        return x.new_empty(x.shape), x.new_empty(0, gate_up.shape[1]), routing.table
    gemms = _gemms(backend)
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
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """Returns the gradients of `forward`'s first six arguments, where `needs` asks for them.

    The experts' outputs were not kept: a routing weight's gradient, `dy . (down @ hidden)`, is also
    `(dy @ down) . hidden`, and both of those are at hand.
    """
    routing = Routing(table, weights.shape[0], weights.shape[1], down.shape[0])
    if routing.slots == 0:
        likes = x, gate_up, down, weights, gate_up[..., 0], down[..., 0]
        return [
            t.new_zeros(t.shape) if need else None for t, need in zip(likes, needs, strict=True)
        ]
    gemms, dy = _gemms(backend), dy.contiguous()
    dx = d_gate_up = d_down = d_gate_up_bias = d_down_bias = None
    d_pre, weighted, d_weights = gemms.activation_grad(dy, down, pre, weights, routing, activation)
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
    return [dx, d_gate_up, d_down, d_weights if needs[3] else None, d_gate_up_bias, d_down_bias]


def _bias_dots(dy: Tensor, down_bias: Tensor, routing: Routing) -> Tensor:
    """Returns [T,K]: the dot product of each slot's `dy` with its expert's bias, or zero."""
    experts = torch.searchsorted(routing.offsets[1:-1], routing.inverse, right=True)
    dots = (dy @ down_bias.T).gather(1, experts.view(-1, routing.top_k))
    return dots.masked_fill_(~routing.is_routed(), 0)


def decode(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert_ids: Tensor,
    activation: str,
) -> Tensor:
    """The forward pass as matrix-vector products, with no sort: see cuda/decode.cu."""
    x, gate_up, down = dense(x), dense(gate_up), dense(down)
    ids, weights = expert_ids.contiguous(), weights.contiguous()
    biases = [None if bias is None else bias.contiguous() for bias in (gate_up_bias, down_bias)]
    hidden, y = x.new_empty(ids.numel(), down.shape[2]), torch.empty_like(x)
    _library.call(
        "decode",
        x.get_device(),
        *map(address, (x, gate_up, down, *biases, ids, weights, hidden, y)),
        *(DTYPES[x.dtype], DTYPES[weights.dtype], ids.itemsize, ACTIVATIONS[activation]),
        *ids.shape,
        *down.shape,
    )
    return y
