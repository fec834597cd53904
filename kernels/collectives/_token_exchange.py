"""Sends tokens to the ranks that hold their experts, and sums the outputs. Each is the other's
adjoint, so the backward pass runs the same two exchanges.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit.kernels.base.torch import modes
from moekit.kernels.collectives import _handshake, codec
from moekit.kernels.collectives._link import Link, Wait
from moekit.kernels.collectives.wire_formats import Format, new_packets

NO_FORWARD_MODE = "ExpertParallelMoE has no forward-mode derivative and no torch.func rules"


class Received(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor
    flags: list[int]  # By rank.


class Route:
    """One call's traffic. A row is one token sent to one rank, and rows are ordered by rank.

    A token goes to a rank once, however many of its experts are there.
    """

    def __init__(
        self,
        link: Link,
        call: str,
        owners: Tensor,
        dispatch_format: Format | None,
        combine_format: Format | None,
    ) -> None:
        """`owners` is [T, K]: the rank that holds each expert, or `link.size` for none."""
        self._link, self._call = link, call
        self._dispatch_format, self._combine_format = dispatch_format, combine_format
        routed = owners.new_zeros(link.size + 1, owners.shape[0], dtype=torch.bool)
        self._routed = routed.scatter_(0, owners.T, True)[:-1]
        self._sent: list[int] = self._routed.sum(1).tolist()
        self._tokens = torch.nonzero_static(self._routed, size=sum(self._sent))[:, 1]
        self._received: list[int] = []

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor, flags: int) -> Received:
        """A row is the token, its int32 ids and its float32 weights, in one message."""
        parts = [_bytes(part) for part in (_encode(x, self._dispatch_format), ids, weights)]
        widths = [part.shape[1] for part in parts]
        # The GPU's dequantiser reads packets in the receive buffer, and wants them aligned.
        padding = parts[0].new_zeros(x.shape[0], -sum(widths) % 16)
        rows = torch.cat([*parts, padding], dim=1).index_select(0, self._tokens)
        headers, rows = _handshake.agree_and_send(self._link, self._call, rows, self._sent, flags)
        self._received = [header.number for header in headers]
        arrived, ids, weights, _ = rows.split([*widths, padding.shape[1]], dim=1)
        if self._dispatch_format is None:
            arrived = _from_bytes(arrived, x.dtype)
        return Received(
            _decode(arrived, self._dispatch_format, like=x),
            _from_bytes(ids, torch.int32),
            _from_bytes(weights, torch.float32),
            [header.flags for header in headers],
        )

    def combine(self, outputs: Tensor) -> Tensor:
        return self._return_and_sum(outputs, self._combine_format)

    def dispatch_backward(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return self.combine(x), self._return_and_sum(weights, None)

    def combine_backward(self, y: Tensor, number: int) -> Tensor:
        """`number` tells this call of the layer from its others."""
        with _handshake.shared_refusal(self._link, y):
            modes.refuse_tangents(NO_FORWARD_MODE, y)
            # The ranks' second-order graphs would differ, and so would their exchanges.
            if torch.is_grad_enabled():
                raise RuntimeError("ExpertParallelMoE has no second derivative (create_graph=True)")
        _handshake.agree(self._link, f"backward of call {number} of {self._call}", y)
        rows = _encode(y, self._dispatch_format).index_select(0, self._tokens)
        rows, wait = self._start(rows, self._sent, self._received)
        wait()
        return _decode(rows, self._dispatch_format, like=y)

    def _return_and_sum(self, outputs: Tensor, format: Format | None) -> Tensor:
        """Adds each token's rows in rank order, with no atomics."""
        rows, wait = self._start(_encode(outputs, format), self._received, self._sent)
        order, offsets = self._rows_by_token
        wait()
        rows = _decode(rows, format, like=outputs)
        if not order.numel():
            return rows.new_zeros(offsets.numel(), rows.shape[1])
        with torch.autocast(rows.device.type, enabled=False):
            return torch.nn.functional.embedding_bag(order, rows, offsets, mode="sum")

    @functools.cached_property
    def _rows_by_token(self) -> tuple[Tensor, Tensor]:
        counts = self._routed.sum(0)
        return self._tokens.argsort(stable=True), counts.cumsum(0) - counts

    def _start(self, rows: Tensor, leaving: list[int], arriving: list[int]) -> tuple[Tensor, Wait]:
        result = rows.new_empty(sum(arriving), rows.shape[1])
        return result, self._link.uneven_all_to_all(rows.contiguous(), result, leaving, arriving)


def _bytes(rows: Tensor) -> Tensor:
    # A contiguous tensor may still have any stride along an axis of one element.
    rows = rows.resolve_neg().contiguous()
    return rows.as_strided(rows.shape, (rows.shape[1], 1)).view(torch.uint8)


def _from_bytes(columns: Tensor, dtype: torch.dtype) -> Tensor:
    return columns.clone(memory_format=torch.contiguous_format).view(dtype)


def _encode(rows: Tensor, format: Format | None) -> Tensor:
    rows = rows.resolve_neg()
    if format is None:
        return rows
    packets = new_packets(rows.shape[0], rows.shape[1], rows.device)
    codec.quantize(format, rows.contiguous(), packets, rows.shape[1])
    return packets


def _decode(packets: Tensor, format: Format | None, like: Tensor) -> Tensor:
    if format is None:
        return packets
    rows = like.new_empty(packets.shape[0], like.shape[1])
    codec.dequantize(format, packets, rows, like.shape[1])
    return rows


class Dispatch(torch.autograd.Function):
    """Links the tokens and weights that have arrived to those that were sent.

    `anchor` requires a gradient, so that `backward` runs even if only other ranks need it.
    """

    @staticmethod
    def forward(
        ctx: Any, route: Route, received: Received, x: Tensor, weights: Tensor, anchor: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.route = route
        return received.x.detach(), received.weights.detach()

    @staticmethod
    def backward(ctx: Any, x: Tensor, weights: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.route.dispatch_backward(x, weights), None


class Combine(torch.autograd.Function):
    """`arrived` and `anchor` tie the graph together on a rank whose experts did not use them."""

    @staticmethod
    def forward(
        ctx: Any, route: Route, number: int, outputs: Tensor, arrived: Tensor, anchor: Tensor
    ) -> Tensor:
        ctx.route, ctx.number = route, number
        # Checkpointing recomputes when a saved tensor is first read, and stops at the last one.
        # With this one, every rank repeats both exchanges, whatever its experts have saved.
        ctx.save_for_backward(anchor)
        return route.combine(outputs)

    @staticmethod
    def backward(ctx: Any, y: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        return None, None, ctx.route.combine_backward(y, ctx.number), None, None
