"""Calls the C++ gather."""

import ctypes

from torch import Tensor

from moekit.kernels._native import sparse_kv as _native
from moekit.kernels.base.cpu import CpuPool, default_pool, find_isa, pool_or_default
from moekit.kernels.base.torch import ops
from moekit.kernels.sparse_kv._selection import Selection


def pool_handle(pool: CpuPool | None) -> Tensor | None:
    """A pool in the form that a torch op can take. None stands for the default pool."""
    return None if pool is None else pool_or_default(pool).handle


def gather(
    selection: Selection,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    positions: Tensor | None = None,
    *,
    pool: Tensor | None,
) -> None:
    native = selection.native()
    latent, rope = selection.kv_cache, selection.rope_cache
    _native.gather(
        (default_pool() if pool is None else ops.owner_of(pool)).native,
        find_isa(),
        ctypes.addressof(native),
        *(latent.data_ptr(), latent.stride(0), selection.rank),
        *(rope.data_ptr(), rope.stride(0), selection.rope),
        *(k.data_ptr(), v.data_ptr(), lengths.data_ptr()),
        0 if positions is None else positions.data_ptr(),
    )
