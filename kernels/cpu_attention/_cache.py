"""One layer's keys and values."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from moekit.kernels._native import cpu_attention as _native
from moekit.kernels.base.cpu import find_isa
from moekit.kernels.base.torch.checks import (
    FLOATS,
    address,
    check_cpu_tensor,
    check_integer,
    check_shape,
)
from moekit.kernels.formats import DTYPE_CODES

_MAX_SIDE = 1 << 16
_MAX_LENGTH = 1 << 30


class KvCache:
    """The keys and values of a batch. It grows by pages, and never moves a stored token.

    It holds the positions from `start` and below `length`. One that was never stored reads as
    zeros. With `is_latent`, a value is the first `value_dim` entries of its key, as in MLA. Only
    one thread may use a cache while it changes.
    """

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        key_dim: int,
        value_dim: int,
        is_latent: bool = False,
        dtype: torch.dtype = torch.float16,
    ) -> None:
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be {' or '.join(map(str, FLOATS))}, got {dtype!r}")
        self.batch = check_integer("batch", batch, 0)
        kv_heads = check_integer("kv_heads", kv_heads, 1, _MAX_SIDE)
        key_dim = check_integer("key_dim", key_dim, 1, _MAX_SIDE)
        value_dim = check_integer("value_dim", value_dim, 1, key_dim if is_latent else _MAX_SIDE)
        self.shape = (kv_heads, key_dim, value_dim, bool(is_latent))
        self.dtype = dtype
        self.native = _native.Cache(self.batch, *self.shape, DTYPE_CODES[dtype], find_isa())
        # Copies of the native ones, since a model reads them for every layer and token.
        self.start = self.length = 0

    @property
    def nbytes(self) -> int:
        """The size of its pages. A shared one counts for each sequence that uses it."""
        return int(self.native.nbytes())

    def resize(self, length: int) -> None:
        """Grows or crops. Native code may store into the new positions until the next `select`."""
        length = check_integer("length", length, 0, _MAX_LENGTH)
        if length < self.start:
            raise ValueError(
                f"cannot crop the cache to {length} positions: those before {self.start} were "
                f"released"
            )
        self.native.resize(length)
        self.length = length

    def release_before(self, position: int) -> None:
        """Frees the whole pages before `position`. An empty cache starts there instead."""
        self.native.release_before(check_integer("position", position, 0, _MAX_LENGTH))
        self.start, self.length = self.native.start(), self.native.length()

    def write(self, position: int, keys: Tensor, values: Tensor | None = None) -> None:
        """Stores `[batch, kv_heads, tokens, dim]` tensors at positions that the cache holds.

        Raises OverflowError, and stores nothing, if a finite value does not fit the dtype.
        """
        kv_heads, key_dim, value_dim, is_latent = self.shape
        keys = _floats("keys", keys)
        tokens = keys.shape[-2] if keys.ndim > 1 else 0
        check_shape("keys", keys, (self.batch, kv_heads, tokens, key_dim))
        if is_latent:
            values = keys
        else:
            values = _floats("values", values)
            check_shape("values", values, (self.batch, kv_heads, tokens, value_dim))
        span = self._held(position, check_integer("position", position, 0) + tokens)
        if not self.native.write(*span, address("keys", keys), address("values", values)):
            raise OverflowError(f"a key or value is too large for a {self.dtype} cache")

    def read(self, begin: int, end: int) -> tuple[Tensor, Tensor]:
        """The keys and values from `begin` and below `end`, in float32 and `write`'s layout."""
        begin, end = self._held(begin, end)
        kv_heads, key_dim, value_dim, _ = self.shape
        keys, values = (
            torch.empty(self.batch, kv_heads, end - begin, dim, dtype=torch.float32, device="cpu")
            for dim in (key_dim, value_dim)
        )
        self.native.read(begin, end, keys.data_ptr(), values.data_ptr())
        return keys, values

    def select(self, indices: Iterable[int] | Tensor) -> "KvCache":
        """A new cache of these sequences, which may repeat. A page is copied only when written."""
        listed = indices.tolist() if isinstance(indices, Tensor) else indices
        sequences = [check_integer("indices", index, 0, self.batch - 1) for index in listed]
        result = object.__new__(type(self))
        vars(result).update(vars(self), batch=len(sequences), native=self.native.select(sequences))
        return result

    def __copy__(self) -> "KvCache":
        return self.select(range(self.batch))

    def __deepcopy__(self, memo: Any) -> "KvCache":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        keys, values = self.read(self.start, self.length)
        state = self.start, keys.to(self.dtype), None if self.shape[3] else values.to(self.dtype)
        return type(self), (self.batch, *self.shape, self.dtype), state

    def __setstate__(self, state: tuple[int, Tensor, Tensor | None]) -> None:
        start, keys, values = state
        self.release_before(start)
        self.resize(start + keys.shape[2])
        self.write(start, keys, values)

    def __repr__(self) -> str:
        arguments = ", ".join(map(str, (self.batch, *self.shape, self.dtype)))
        return f"<KvCache({arguments}) of positions {self.start} to {self.length}>"

    def _held(self, begin: int, end: int) -> tuple[int, int]:
        begin, end = check_integer("begin", begin, 0), check_integer("end", end, 0)
        if not self.start <= begin <= end <= self.length:
            raise ValueError(
                f"the cache holds positions {self.start} to {self.length}, not {begin} to {end}"
            )
        return begin, end


def _floats(name: str, tensor: Any) -> Tensor:
    check_cpu_tensor(name, tensor)
    result: Tensor = tensor.detach().float().contiguous()
    return result
