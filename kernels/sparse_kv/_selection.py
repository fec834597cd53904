"""The arguments that the gather and the attention share, checked."""

import ctypes
import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from moekit.kernels.base.cuda.library import fields
from moekit.kernels.base.torch.checks import INT_MAX, check_device, check_shape, check_tensor

_CACHE_DTYPES = (torch.float16, torch.bfloat16)


class NativeSelection(ctypes.Structure):
    """`Selection` of selection.h."""

    _fields_ = fields(
        "topk num_blocks block_table seq_lens",
        ints="batch queries kv_heads front chosen near block_len page_size max_pages pages",
    )


@dataclasses.dataclass
class Selection:
    """A paged cache and the blocks that each query reads from it."""

    topk: Tensor
    num_blocks: Tensor
    kv_cache: Tensor
    rope_cache: Tensor
    block_table: Tensor
    seq_lens: Tensor
    page_size: int
    block_len: int
    front: int
    near: int
    kv_heads: int

    def __post_init__(self) -> None:
        self._check_types()
        self.batch, self.queries, self.chosen = self.topk.shape
        self.slots = self.front + self.chosen + self.near
        self.pages = self.kv_cache.shape[0] // self.page_size
        self.max_pages = self.block_table.shape[1]
        self.rank = self.kv_cache.shape[1] // self.kv_heads
        self.rope = self.rope_cache.shape[1] // self.kv_heads
        self.rows_per_head = self.slots * self.block_len
        self.rows = self.batch * self.queries * self.kv_heads * self.rows_per_head
        self._check_shapes()
        self.topk, self.num_blocks = self.topk.contiguous(), self.num_blocks.contiguous()
        self.block_table, self.seq_lens = self.block_table.contiguous(), self.seq_lens.contiguous()

    @property
    def device(self) -> torch.device:
        return self.kv_cache.device

    @property
    def run_rows(self) -> int:
        """Selected rows come in runs this long that lie in one block and on one page."""
        return math.gcd(self.block_len, self.page_size)

    def tensors(self) -> list[Tensor]:
        caches = [self.kv_cache, self.rope_cache]
        return [self.topk, self.num_blocks, *caches, self.block_table, self.seq_lens]

    def layout(self) -> list[int]:
        return [self.page_size, self.block_len, self.front, self.near, self.kv_heads]

    def native(self) -> NativeSelection:
        return NativeSelection(
            self.topk.data_ptr(),
            self.num_blocks.data_ptr(),
            self.block_table.data_ptr(),
            self.seq_lens.data_ptr(),
            *(self.batch, self.queries, self.kv_heads, self.front, self.chosen, self.near),
            *(self.block_len, self.page_size, self.max_pages, self.pages),
        )

    def _check_types(self) -> None:
        check_integer("page_size", self.page_size, minimum=1)
        check_integer("block_len", self.block_len, minimum=1)
        check_integer("front", self.front, minimum=0)
        check_integer("near", self.near, minimum=0)
        check_integer("num_kv_heads", self.kv_heads, minimum=1)
        check_axes("kv_cache", self.kv_cache, ("rows", "columns"), _CACHE_DTYPES)
        device, index = self.device, (torch.int32,)
        if device.type not in ("cpu", "cuda", "meta"):
            raise ValueError(f"kv_cache must be on the CPU or a CUDA device, not {device}")
        cache = (self.kv_cache.dtype,)
        check_axes("rope_cache", self.rope_cache, ("rows", "columns"), cache, device)
        check_axes("topk", self.topk, ("batch", "queries", "count"), index, device)
        check_axes("num_blocks", self.num_blocks, ("batch", "queries"), index, device)
        check_axes("block_table", self.block_table, ("batch", "max_pages"), index, device)
        check_axes("seq_lens", self.seq_lens, ("batch",), index, device)

    def _check_shapes(self) -> None:
        check_shape("num_blocks", self.num_blocks, (self.batch, self.queries))
        check_shape("block_table", self.block_table, (self.batch, self.max_pages))
        check_shape("seq_lens", self.seq_lens, (self.batch,))
        rows = self.kv_cache.shape[0]
        if rows % self.page_size:
            raise ValueError(f"kv_cache's {rows} rows are not whole pages of {self.page_size}")
        if self.rope_cache.shape[0] != rows:
            raise ValueError(f"rope_cache has {self.rope_cache.shape[0]} rows, kv_cache {rows}")
        if self.kv_cache.shape[1] == 0:
            raise ValueError("kv_cache has no columns")
        for name, cache in (("kv_cache", self.kv_cache), ("rope_cache", self.rope_cache)):
            columns = cache.shape[1]
            if columns % self.kv_heads:
                raise ValueError(
                    f"{name}'s {columns} columns do not divide among {self.kv_heads} KV heads"
                )
            if columns > 1 and rows > 0 and cache.stride(1) != 1:
                raise ValueError(f"each row of {name} must be contiguous; a cache is never copied")
        if rows > INT_MAX or self.rows_per_head > INT_MAX:
            raise ValueError("the cache and a query's selection must each have under 2**31 rows")


def check_integer(name: str, value: Any, *, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if not minimum <= value <= INT_MAX:
        raise ValueError(f"{name} must be from {minimum} to {INT_MAX}, got {value}")


def check_axes(
    name: str,
    tensor: Any,
    axes: tuple[str, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None = None,
) -> None:
    # Each is tested here first: a decoding step waits for the host, and a call costs more.
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
        check_tensor(name, tensor, dtypes)
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}], got shape {list(tensor.shape)}")
    if device is not None and tensor.device != device:
        check_device(name, tensor, device)
