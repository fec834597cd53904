"""Calls the C++ gather. Its modules are imported on first use, because a GPU needs neither."""

import ctypes
from typing import Any

from torch import Tensor

from moekit.kernels.sparse_kv._selection import Selection

_DEFAULT_POOL = 0


def pool_address(pool: Any) -> int:
    """A pool as an integer, which is what a torch op can take."""
    if pool is None:
        return _DEFAULT_POOL
    from moekit.kernels.cpu_moe import CpuPool

    if not isinstance(pool, CpuPool):
        raise TypeError(f"pool must be a CpuPool, not {type(pool).__name__}")
    return pool.address


def gather(
    selection: Selection,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    positions: Tensor | None = None,
    *,
    pool: int,
) -> None:
    from moekit.kernels.cpu_moe import default_pool
    from moekit.kernels.sparse_kv._native import gather as native_gather

    native = selection.native()
    latent, rope = selection.kv_cache, selection.rope_cache
    native_gather(
        default_pool().address if pool == _DEFAULT_POOL else pool,
        ctypes.addressof(native),
        *(latent.data_ptr(), latent.stride(0), selection.rank),
        *(rope.data_ptr(), rope.stride(0), selection.rope),
        *(k.data_ptr(), v.data_ptr(), lengths.data_ptr()),
        0 if positions is None else positions.data_ptr(),
    )
