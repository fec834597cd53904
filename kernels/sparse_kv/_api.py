"""select_kv and selected_attention: their checks, their torch ops and the choice of a back end."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moekit.kernels.base.cpu import CpuPool
from moekit.kernels.base.torch import modes
from moekit.kernels.base.torch.checks import check_choice, check_shape
from moekit.kernels.sparse_kv import _cpu
from moekit.kernels.sparse_kv._selection import Selection, check_axes
from moekit.kernels.sparse_kv.hopper import _launch as _hopper

_OUTPUT_NAMES = ("k", "v", "lengths", "positions")
_BACKENDS = ("hopper", "triton", "cpu", "torch")


def select_kv(
    topk: Tensor,
    num_blocks: Tensor,
    kv_cache: Tensor,
    rope_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    page_size: int,
    block_len: int,
    front: int,
    near: int,
    num_kv_heads: int = 1,
    out: Sequence[Tensor] | None = None,
    return_positions: bool = False,
    pool: CpuPool | None = None,
) -> tuple[Tensor, ...]:
    """Copies each query's selected blocks out of a paged cache. Returns `(k, v, lengths)`.

    A query's slots hold the first `front` blocks, those in `topk`, and the last `near`. Rows are
    ordered by sequence, query, KV head, slot and row; `k` has the latent and the rope part, `v` the
    latent. Rows that name no token are zero, and `lengths` counts one head's other rows.

    With `return_positions`, a fourth result gives each row's token position, or -1. `out` holds
    buffers for the leading results, at least `(k, v)`. `pool` has the threads for a CPU cache.
    """
    tensors = (topk, num_blocks, kv_cache, rope_cache, block_table, seq_lens)
    selection = Selection(*tensors, page_size, block_len, front, near, num_kv_heads)
    results = _outputs(selection, out, return_positions)
    floats = kv_cache, rope_cache, *results[:2]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in floats):
        raise ValueError(
            "select_kv has no gradient: detach the caches and `out`, or use torch.no_grad()"
        )
    modes.refuse_tangents("select_kv has no gradient", *floats)
    pool_handle = _cpu.pool_handle(pool)
    if modes.needs_dispatcher(*tensors, *results):
        _gather_op(selection.tensors(), selection.layout(), results, pool_handle)
    else:
        _gather(selection, results, pool_handle)
        if out is not None:  # As the dispatcher would, for a backward pass that saved a buffer.
            torch.autograd.graph.increment_version(out)
    return tuple(results)


def selected_attention(
    q: Tensor,
    topk: Tensor,
    num_blocks: Tensor,
    kv_cache: Tensor,
    rope_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    page_size: int,
    block_len: int,
    front: int,
    near: int,
    scale: float | None = None,
    num_kv_heads: int = 1,
    backend: str | None = None,
    pool: CpuPool | None = None,
) -> Tensor:
    """Softmax attention over the rows that `select_kv` would gather, each distinct token once.

    `q` is `[B, S, heads, rank + rope]` and the result `[B, S, heads, rank]`. Query `s` sits at
    position `seq_lens[b] - S + s` and sees nothing later; with no row to see, it gives zeros.
    `scale` defaults to `(rank + rope) ** -0.5`. There is no gradient.

    `backend` is "hopper", "triton", "cpu" or "torch"; by default, the first that can do the call.
    One that is asked for by name never falls back.
    """
    tensors = (topk, num_blocks, kv_cache, rope_cache, block_table, seq_lens)
    selection = Selection(*tensors, page_size, block_len, front, near, num_kv_heads)
    width = selection.rank + selection.rope
    axes = ("batch", "queries", "heads", "rank + rope")
    check_axes("q", q, axes, (kv_cache.dtype,), selection.device)
    check_shape("q", q, (selection.batch, selection.queries, q.shape[2], width))
    if q.shape[2] % num_kv_heads:
        raise ValueError(f"q's {q.shape[2]} heads do not divide among {num_kv_heads} KV heads")
    if backend is not None:
        check_choice("backend", backend, _BACKENDS)
    if scale is not None and not isinstance(scale, (int, float, torch.SymFloat)):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}")
    scale = width**-0.5 if scale is None else float(scale)
    pool_handle = _cpu.pool_handle(pool)
    modes.refuse_tangents("selected_attention has no gradient", q, kv_cache, rope_cache)
    # The op makes a backward pass an error, where a direct call would silently detach.
    tracks_gradient = q.requires_grad or kv_cache.requires_grad or rope_cache.requires_grad
    if modes.needs_dispatcher(q, *tensors) or (tracks_gradient and torch.is_grad_enabled()):
        out: Tensor = _attend_op(
            q, selection.tensors(), selection.layout(), scale, backend, pool_handle
        )
        return out
    return _attend(q, selection, scale, backend, pool_handle)


def _outputs(selection: Selection, out: Any, with_positions: bool) -> list[Tensor]:
    dtype, device = selection.kv_cache.dtype, selection.device
    wanted = [
        (("rows", "rank + rope"), (selection.rows, selection.rank + selection.rope), dtype),
        (("rows", "rank"), (selection.rows, selection.rank), dtype),
        (("batch", "queries"), (selection.batch, selection.queries), torch.int32),
        (("rows",), (selection.rows,), torch.int32),
    ][: 4 if with_positions else 3]
    if out is not None and not (isinstance(out, (tuple, list)) and 2 <= len(out) <= len(wanted)):
        names = ", ".join(_OUTPUT_NAMES[: len(wanted)])
        raise TypeError(f"out must be a tuple of at least the first two of ({names})")
    results = [] if out is None else list(out)
    for name, buffer, (axes, shape, dtype) in zip(_OUTPUT_NAMES, results, wanted, strict=False):
        check_axes(f"out's {name}", buffer, axes, (dtype,), device)
        check_shape(f"out's {name}", buffer, shape)
        if not buffer.is_contiguous():
            raise ValueError(f"out's {name} must be contiguous")
    missing = wanted[len(results) :]
    return results + [torch.empty(shape, dtype=dtype, device=device) for _, shape, dtype in missing]


def _span(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    rows, columns = tensor.shape  # Only a cache may have gaps.
    return start, start + ((rows - 1) * tensor.stride(0) + columns) * tensor.itemsize


def _check_disjoint(selection: Selection, results: Sequence[Tensor]) -> None:
    taken = [_span(tensor) for tensor in selection.tensors()]
    for name, result in zip(_OUTPUT_NAMES, results, strict=False):
        start, end = _span(result)
        for other_start, other_end in taken:
            if other_start < end and start < other_end and start < end:
                raise ValueError(f"out's {name} overlaps an input or another output")
        taken.append((start, end))


def _gather(selection: Selection, results: Sequence[Tensor], pool_handle: Tensor | None) -> None:
    _check_disjoint(selection, results)
    if selection.kv_cache.is_cuda:
        from moekit.kernels.sparse_kv.triton._gather import gather

        with torch.cuda.device(selection.device):
            gather(selection, *results)
    else:
        _cpu.gather(selection, *results, pool=pool_handle)


def _attend(
    q: Tensor, selection: Selection, scale: float, backend: str | None, pool_handle: Tensor | None
) -> Tensor:
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, got {scale}")
    if q.numel() == 0 or selection.rows == 0 or selection.pages == 0:
        return q.new_zeros((*q.shape[:3], selection.rank))
    if backend == "cpu" or (backend is None and not q.is_cuda):
        if q.is_cuda:
            raise ValueError(f"the cpu back end needs tensors on the CPU, not on {q.device}")
        return _cpu.attend(q, selection, scale, pool_handle)
    if backend == "torch":
        from moekit.kernels.sparse_kv import _unfused

        return _unfused.attend(
            q, selection, scale, lambda part, results: _gather(part, results, pool_handle)
        )
    with torch.cuda.device(q.device.index if q.is_cuda else -1):
        if backend != "triton":
            reason = _hopper.declines(selection)
            if reason is None:
                return _hopper.attend(q, selection, scale)
            if backend == "hopper":
                raise ValueError(f"the hopper back end {reason}")
        from moekit.kernels.sparse_kv.triton._attention import attend

        return attend(q, selection, scale)


def _rebuild(tensors: Sequence[Tensor], layout: Sequence[int]) -> Selection:
    arguments: list[Any] = [*tensors, *layout]
    return Selection(*arguments)


@torch.library.custom_op("moekit::select_kv", mutates_args=("results",))
def _gather_op(
    tensors: list[Tensor], layout: list[int], results: list[Tensor], pool: Tensor | None
) -> None:
    _gather(_rebuild(tensors, layout), results, pool)


@torch.library.custom_op("moekit::selected_attention", mutates_args=())
def _attend_op(
    q: Tensor,
    tensors: list[Tensor],
    layout: list[int],
    scale: float,
    backend: str | None,
    pool: Tensor | None,
) -> Tensor:
    return _attend(q, _rebuild(tensors, layout), scale, backend, pool)


@_attend_op.register_fake
def _attend_fake(q: Tensor, tensors: list[Tensor], layout: list[int], *_: Any) -> Tensor:
    return q.new_empty((*q.shape[:3], _rebuild(tensors, layout).rank))
