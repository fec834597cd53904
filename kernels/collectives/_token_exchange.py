"""Sends tokens to the ranks that hold their experts, and sums the answers. Each is the other's
adjoint, so the backward pass runs the same two exchanges.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moekit.kernels.collectives import _codec, _handshake
from moekit.kernels.collectives._formats import Format, new_packets
from moekit.kernels.collectives._link import Link, Wait


@dataclasses.dataclass
class Route:
    """One call's traffic. A row is one token's visit to one rank; rows are ordered by rank."""

    link: Link
    call: str
    visits: Tensor  # bool [ranks, T]
    tokens: Tensor  # The token of each row that leaves.
    sent: list[int]
    received: list[int]
    dispatch_format: Format | None
    combine_format: Format | None

    def outward(self, rows: Tensor) -> tuple[Tensor, Wait]:
        return self._start(rows, self.sent, self.received)

    def homeward(self, rows: Tensor) -> tuple[Tensor, Wait]:
        return self._start(rows, self.received, self.sent)

    def dispatch(self, x: Tensor) -> Tensor:
        """[T, H] to the rows that arrive here. A token is quantised once, however far it goes."""
        rows, wait = self.outward(_encode(x, self.dispatch_format).index_select(0, self.tokens))
        wait()
        return _decode(rows, self.dispatch_format, like=x)

    def combine(self, answers: Tensor) -> Tensor:
        """The rows that arrived here to [T, H], summed in rank order with no atomics."""
        rows, wait = self.homeward(_encode(answers, self.combine_format))
        order, offsets = self._rows_by_token
        wait()
        rows = _decode(rows, self.combine_format, like=answers)
        if not order.numel():
            return rows.new_zeros(self.visits.shape[1], rows.shape[1])
        with torch.autocast(rows.device.type, enabled=False):
            return torch.nn.functional.embedding_bag(order, rows, offsets, mode="sum")

    @functools.cached_property
    def _rows_by_token(self) -> tuple[Tensor, Tensor]:
        counts = self.visits.sum(0)
        return self.tokens.argsort(stable=True), counts.cumsum(0) - counts

    def _start(self, rows: Tensor, leaving: list[int], arriving: list[int]) -> tuple[Tensor, Wait]:
        result = rows.new_empty(sum(arriving), rows.shape[1])
        return result, self.link.uneven_all_to_all(rows.contiguous(), result, leaving, arriving)


def _encode(rows: Tensor, format: Format | None) -> Tensor:
    if format is None:
        return rows
    packets = new_packets(rows.shape[0], rows.shape[1], rows.device)
    _codec.quantize(format, rows.contiguous(), packets, rows.shape[1])
    return packets


def _decode(packets: Tensor, format: Format | None, like: Tensor) -> Tensor:
    if format is None:
        return packets
    rows = like.new_empty(packets.shape[0], like.shape[1])
    _codec.dequantize(format, packets, rows, like.shape[1])
    return rows


class Dispatch(torch.autograd.Function):
    """Returns the tokens, local ids and weights that arrive here.

    `anchor` requires a gradient if any rank's inputs do, so that all ranks run `backward` or none.
    """

    @staticmethod
    def forward(
        ctx: Any, route: Route, x: Tensor, ids: Tensor, weights: Tensor, anchor: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.route = route
        # Ids and weights share a message, as int32 and float32 bits.
        routing, wait = route.outward(torch.cat([ids, weights.view(torch.int32)], dim=1))
        x = route.dispatch(x)
        wait()
        ids, weights = (
            half.clone(memory_format=torch.contiguous_format) for half in routing.chunk(2, 1)
        )
        return x, ids, weights.view(torch.float32)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, x: Tensor, _: Tensor, weights: Tensor) -> tuple[Tensor | None, ...]:
        weights, wait = ctx.route.homeward(weights)
        x = ctx.route.combine(x)
        wait()
        return None, x, None, weights, None


class Combine(torch.autograd.Function):
    """`arrived` and `anchor` tie the graph together on a rank whose experts did not use them."""

    @staticmethod
    def forward(ctx: Any, route: Route, answers: Tensor, arrived: Tensor, anchor: Tensor) -> Tensor:
        ctx.route = route
        return route.combine(answers)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, y: Tensor) -> tuple[Tensor | None, ...]:
        _handshake.agree(ctx.route.link, f"backward of {ctx.route.call}", y)
        return None, ctx.route.dispatch(y), None, None
