"""`dispatch`, and the differentiable gather and combine of its plan."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from moekit.kernels.base.torch import modes, ops
from moekit.kernels.base.torch.checks import check_tensor
from moekit.kernels.gpu_moe import _routing
from moekit.kernels.gpu_moe._checks import check_ids, check_like, check_positive
from moekit.kernels.gpu_moe._routing import Routing

_NO_FORWARD_MODE = "a plan's gather and combine have no forward-mode derivative"


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Slots (`token * K + choice`) sorted by expert. All four arrays are int32; only read them."""

    _routing: Routing
    _ids_shape: tuple[int, ...]

    @property
    def counts(self) -> Tensor:
        """[E]: the slots of each expert."""
        return self._routing.counts

    @property
    def offsets(self) -> Tensor:
        """[E+1]: expert `e` has rows `offsets[e]` to `offsets[e+1]`. Later rows have no expert."""
        return self._routing.offsets

    @property
    def order(self) -> Tensor:
        """[T*K]: the slot in each row. An expert's slots are in ascending order."""
        return self._routing.order

    @property
    def inverse(self) -> Tensor:
        """[T*K]: the row of each slot."""
        return self._routing.inverse

    def gather(self, x: Tensor) -> Tensor:
        """Copies tokens [...,H] into rows [T*K,H]. Rows of no expert are zero."""
        check_tensor("x", x)
        width = x.shape[-1] if x.ndim else 1
        check_like("x", x, (*self._ids_shape[:-1], width), self._routing.table.device)
        modes.refuse_tangents(_NO_FORWARD_MODE, x)
        rows: Tensor = _gather(x.reshape(self._routing.num_tokens, width), None, *self._routing)
        return rows

    def combine(self, rows: Tensor, routing_weights: Tensor | None = None) -> Tensor:
        """Sums each token's rows of [T*K,H], times `routing_weights` [...,K], into [...,H]."""
        routing = self._routing
        check_tensor("rows", rows)
        width = rows.shape[-1] if rows.ndim else 1
        check_like("rows", rows, (routing.slots, width), routing.table.device)
        if routing_weights is not None:
            check_tensor("routing_weights", routing_weights)
            check_like("routing_weights", routing_weights, self._ids_shape, rows.device)
            routing_weights = routing_weights.reshape(routing.num_tokens, routing.top_k)
        modes.refuse_tangents(_NO_FORWARD_MODE, rows, routing_weights)
        y: Tensor = _combine(rows, routing_weights, *routing)
        return ops.reshape_result(y, (*self._ids_shape[:-1], width))


def dispatch(expert_ids: Tensor, num_experts: int) -> Plan:
    """Sorts ids [...,K] by expert, stably, with no host sync on a GPU.

    Ids -1 and `num_experts` name no expert. Any other id out of range is a ValueError on the CPU,
    and names no expert on a GPU.
    """
    check_ids(expert_ids)
    check_positive(num_experts=num_experts)
    ids = expert_ids.reshape(-1, expert_ids.shape[-1])
    routing = Routing(_sort(ids, num_experts), ids.shape[0], ids.shape[1], num_experts)
    return Plan(routing, tuple(expert_ids.shape))


@torch.library.custom_op("moekit::dispatch", mutates_args=())
def _sort(expert_ids: Tensor, num_experts: int) -> Tensor:
    return _routing.sort(expert_ids, num_experts).table


@_sort.register_fake
def _(expert_ids: Tensor, num_experts: int) -> Tensor:
    size = _routing.table_size(expert_ids.numel(), num_experts)
    return expert_ids.new_empty(size, dtype=torch.int32)


@torch.library.custom_op("moekit::dispatch_gather", mutates_args=())
def _gather(
    x: Tensor, weights: Tensor | None, table: Tensor, tokens: int, top_k: int, experts: int
) -> Tensor:
    return _routing.gather(x, weights, Routing(table, tokens, top_k, experts))


@_gather.register_fake
def _(x: Tensor, weights: Any, table: Tensor, tokens: int, top_k: int, experts: int) -> Tensor:
    return x.new_empty(tokens * top_k, x.shape[1])


@torch.library.custom_op("moekit::dispatch_combine", mutates_args=())
def _combine(
    rows: Tensor, weights: Tensor | None, table: Tensor, tokens: int, top_k: int, experts: int
) -> Tensor:
    return _routing.combine(rows, weights, Routing(table, tokens, top_k, experts))


@_combine.register_fake
def _(rows: Tensor, weights: Any, table: Tensor, tokens: int, top_k: int, experts: int) -> Tensor:
    return rows.new_empty(tokens, rows.shape[1])


@torch.library.custom_op("moekit::dispatch_row_dots", mutates_args=())
def _row_dots(
    x: Tensor, rows: Tensor, table: Tensor, tokens: int, top_k: int, experts: int
) -> Tensor:
    return _routing.row_dots(x, rows, Routing(table, tokens, top_k, experts))


@_row_dots.register_fake
def _(x: Tensor, rows: Tensor, table: Tensor, tokens: int, top_k: int, experts: int) -> Tensor:
    return x.new_empty(tokens, top_k, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    source, weights, table, *ctx.sizes = inputs
    needs_source = weights is not None and weights.requires_grad
    ctx.save_for_backward(source if needs_source else None, weights, table)


# Gather and combine are each other's transpose.
def _gather_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    modes.refuse_tangents(_NO_FORWARD_MODE, grad)
    x, weights, table = ctx.saved_tensors
    dots = None if x is None else _row_dots(x, grad, table, *ctx.sizes).to(weights.dtype)
    return _combine(grad, weights, table, *ctx.sizes), dots, None, None, None, None


def _combine_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    modes.refuse_tangents(_NO_FORWARD_MODE, grad)
    rows, weights, table = ctx.saved_tensors
    dots = None if rows is None else _row_dots(grad, rows, table, *ctx.sizes).to(weights.dtype)
    return _gather(grad, weights, table, *ctx.sizes), dots, None, None, None, None


def _save_factors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.sizes = inputs[3:]
    ctx.save_for_backward(*inputs[:3])


def _row_dots_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    modes.refuse_tangents(_NO_FORWARD_MODE, grad)
    x, rows, table = ctx.saved_tensors
    routing = table, *ctx.sizes
    return _combine(rows, grad, *routing), _gather(x, grad, *routing), None, None, None, None


_row_dots.register_autograd(_row_dots_backward, setup_context=_save_factors)
_gather.register_autograd(_gather_backward, setup_context=_save)
_combine.register_autograd(_combine_backward, setup_context=_save)
