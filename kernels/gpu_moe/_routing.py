"""The sorted routing, and the moves between token order and expert order. No autograd here.

A slot is one (token, choice) pair, numbered `token * top_k + choice`. A row is a slot's place once
the slots are sorted by expert. Slots that name no expert sort last.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moekit.kernels.base.cuda.library import address
from moekit.kernels.formats import DTYPE_CODES
from moekit.kernels.gpu_moe.cuda._library import LIBRARY, capability, dense

# As in cuda/dispatch.cu.
MAX_NATIVE_EXPERTS = 4000
_ONE_KERNEL_SLOTS = 4096
_MAX_BLOCKS = 128


class Routing(NamedTuple):
    """`table` is int32, laid out as `Routing` in cuda/common.cuh: one allocation for six arrays."""

    table: Tensor
    num_tokens: int
    top_k: int
    num_experts: int

    @property
    def slots(self) -> int:
        return self.num_tokens * self.top_k

    @property
    def order(self) -> Tensor:
        return self.table[: self.slots]

    @property
    def inverse(self) -> Tensor:
        return self.table[self.slots : 2 * self.slots]

    @property
    def tokens(self) -> Tensor:
        return self.table[2 * self.slots : 3 * self.slots]

    @property
    def offsets(self) -> Tensor:
        return self.table.narrow(0, 3 * self.slots, self.num_experts + 1)

    @property
    def counts(self) -> Tensor:
        return self.table.narrow(0, 3 * self.slots + self.num_experts + 1, self.num_experts)

    def is_routed(self) -> Tensor:
        """Returns [T,K]: whether each slot names an expert."""
        return (self.inverse < self.offsets[-1]).view(self.num_tokens, self.top_k)


def table_size(slots: int, num_experts: int) -> int:
    return 3 * slots + 2 * num_experts + 2


def scratch_size(slots: int, num_experts: int) -> int:
    """The int32 values that the native sort needs besides the table."""
    return _MAX_BLOCKS * (num_experts + 1) if slots > _ONE_KERNEL_SLOTS else 0


def _is_native(tensor: Tensor) -> bool:
    return tensor.is_cuda and capability(tensor.get_device()) > 0


def sort(expert_ids: Tensor, num_experts: int) -> Routing:
    """Sorts ids of shape [T,K]."""
    num_tokens, top_k = expert_ids.shape
    slots = num_tokens * top_k
    if not _is_native(expert_ids) or num_experts > MAX_NATIVE_EXPERTS:
        return sort_with_torch(expert_ids, num_experts)
    ids = expert_ids.contiguous()
    table = ids.new_empty(table_size(slots, num_experts), dtype=torch.int32)
    scratch = table.new_empty(size) if (size := scratch_size(slots, num_experts)) else None
    LIBRARY.call(
        "dispatch", ids.get_device(), expert_ids=ids.data_ptr(), table=table.data_ptr(),
        scratch=address(scratch), id_bytes=ids.itemsize, slots=slots, top_k=top_k,
        experts=num_experts,
    )  # fmt: skip
    return Routing(table, num_tokens, top_k, num_experts)


def sort_with_torch(expert_ids: Tensor, num_experts: int) -> Routing:
    ids = expert_ids.flatten()
    if ids.is_cpu and (wrong := ids[(ids < -1) | (ids > num_experts)]).numel():
        raise ValueError(f"expert_ids must be from -1 to {num_experts}, got {int(wrong[0])}")
    keys, order = ids.masked_fill((ids < 0) | (ids > num_experts), num_experts).sort(stable=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(ids), device=ids.device))
    offsets = torch.searchsorted(keys, torch.arange(num_experts + 1, device=ids.device))
    tokens = order // expert_ids.shape[1]
    table = torch.cat([order, inverse, tokens, offsets, offsets.diff(), order.new_zeros(1)]).int()
    return Routing(table, expert_ids.shape[0], expert_ids.shape[1], num_experts)


def _launch(name: str, x: Tensor, rows: Tensor, by_slot: Tensor | None, routing: Routing) -> None:
    by_slot = None if by_slot is None else by_slot.contiguous()
    table, tokens, top_k, experts = routing
    LIBRARY.call(
        name, x.get_device(), by_token=x.data_ptr(), by_row=rows.data_ptr(),
        by_slot=address(by_slot), table=table.data_ptr(), dtype=DTYPE_CODES[x.dtype],
        slot_dtype=0 if by_slot is None else DTYPE_CODES[by_slot.dtype], tokens=tokens, top_k=top_k,
        experts=experts, width=x.shape[1],
    )  # fmt: skip


def gather(x: Tensor, weights: Tensor | None, routing: Routing) -> Tensor:
    """Returns [T*K,H]: each row's token, times its slot's weight. Rows of no expert are zero."""
    if _is_native(x):
        rows = x.new_empty(routing.slots, x.shape[1])
        _launch("gather", dense(x), rows, weights, routing)
        return rows
    rows = x[routing.tokens]
    if weights is not None:
        rows = (rows * weights.flatten()[routing.order, None].float()).to(x.dtype)
    return rows.masked_fill_(~routing.is_routed().flatten()[routing.order, None], 0)


def combine(rows: Tensor, weights: Tensor | None, routing: Routing) -> Tensor:
    """Returns [T,H]: the weighted sum of each token's rows, in float32 and in order of choice."""
    if _is_native(rows):
        y = rows.new_empty(routing.num_tokens, rows.shape[1])
        _launch("combine", y, dense(rows), weights, routing)
        return y
    total = rows.new_zeros(routing.num_tokens, rows.shape[1], dtype=torch.float32)
    inverse, skipped = routing.inverse.view(-1, routing.top_k), ~routing.is_routed()
    for choice in range(routing.top_k):
        term = rows[inverse[:, choice]].float()
        if weights is not None:
            term *= weights[:, choice, None]
        total += term.masked_fill_(skipped[:, choice, None], 0)
    return total.to(rows.dtype)


def combine_into(out: Tensor, rows: Tensor, weights: Tensor, routing: Routing) -> None:
    """`combine` by the CUDA library, for contiguous tensors that are aligned to 16 bytes."""
    _launch("combine", out, rows, weights, routing)


def row_dots(x: Tensor, rows: Tensor, routing: Routing) -> Tensor:
    """Returns float32 [T,K]: the dot product of each slot's token with its row, or zero."""
    if not _is_native(x):
        by_token = rows[routing.inverse].view(routing.num_tokens, routing.top_k, x.shape[1])
        return (by_token.float() * x[:, None]).sum(-1).masked_fill_(~routing.is_routed(), 0)
    dots = x.new_empty(routing.num_tokens, routing.top_k, dtype=torch.float32)
    _launch("row_dots", dense(x), dense(rows), dots, routing)
    return dots
