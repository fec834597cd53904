"""Calls the C++ gather and attention."""

import ctypes
from typing import Any

from torch import Tensor

from moekit.kernels._native import sparse_kv as _native
from moekit.kernels.base.cpu import CpuPool, default_pool, find_isa, pool_or_default
from moekit.kernels.base.torch import ops
from moekit.kernels.base.torch.checks import address
from moekit.kernels.formats import DTYPE_CODES
from moekit.kernels.sparse_kv._selection import Selection


def pool_handle(pool: CpuPool | None) -> Tensor | None:
    """A pool in the form that a torch op can take. None stands for the default pool."""
    return None if pool is None else ops.in_graph(pool_or_default(pool).handle)


def gather(
    selection: Selection,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    positions: Tensor | None = None,
    *,
    pool: Tensor | None,
) -> None:
    results = k.data_ptr(), v.data_ptr(), lengths.data_ptr()
    _call(
        _native.gather, selection, pool, *results, 0 if positions is None else positions.data_ptr()
    )


def attend(q: Tensor, selection: Selection, scale: float, pool: Tensor | None) -> Tensor:
    q, out = q.contiguous(), q.new_empty((*q.shape[:3], selection.rank))
    arguments = DTYPE_CODES[q.dtype], q.shape[2], scale, address("q", q), out.data_ptr()
    _call(_native.attend, selection, pool, *arguments)
    return out


def _call(function: Any, selection: Selection, pool: Tensor | None, *arguments: float) -> None:
    native = selection.native()
    latent, rope = selection.kv_cache, selection.rope_cache
    function(
        (default_pool() if pool is None else ops.owner_of(pool)).native,
        find_isa(),
        ctypes.addressof(native),
        *(latent.data_ptr(), latent.stride(0), selection.rank),
        *(rope.data_ptr(), rope.stride(0), selection.rope),
        *arguments,
    )
