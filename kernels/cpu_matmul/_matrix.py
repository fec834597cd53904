"""The product with a weight matrix, which is packed for the CPU or read in place."""

from typing import Self

import torch

from moekit.kernels._native import cpu_matmul as _native
from moekit.kernels.base.cpu import CpuPool, find_isa, pool_or_default
from moekit.kernels.base.torch import modes, ops
from moekit.kernels.base.torch.checks import address, check_choice, check_cpu_tensor, check_shape
from moekit.kernels.formats import DTYPE_CODES, FLOAT_PACKED_FORMATS, WEIGHT_FORMATS

MAX_SIDE: int = _native.MAX_SIDE
_NO_GRADIENT = "a packed matrix has no gradient"

ops.define(
    "packed_product(Tensor matrix, Tensor x, int rows) -> Tensor",
    lambda matrix, x, rows: matrix._multiply(x),
    lambda x, rows: x.new_empty((*x.shape[:-1], rows)),
    _NO_GRADIENT,
)


def packed_bytes(format: str, rows: int, columns: int, parts: int = 1) -> int:
    """The size of `parts` matrices that are packed together, as gate and up are."""
    return int(_native.packed_bytes(WEIGHT_FORMATS[format].code, rows, columns, parts))


def multiply_plain(pool: CpuPool, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T`. The caller checks that `weight` is contiguous and fits `x`."""
    rows, columns = weight.shape
    x, y = x.contiguous(), x.new_empty((*x.shape[:-1], rows))
    if x.numel():
        source = x.data_ptr(), DTYPE_CODES[x.dtype], columns
        matrix, tokens = (
            (weight.data_ptr(), DTYPE_CODES[weight.dtype], columns),
            x.numel() // columns,
        )
        _native.multiply_plain(
            pool.native, find_isa().name, matrix, rows, columns, source, tokens, y.data_ptr()
        )
    return y


class PackedMatrix:
    """Packs a `[rows, columns]` weight. Calling it gives `x @ weight.T` in the dtype of `x`."""

    def __init__(
        self,
        weight: torch.Tensor,
        format: str,
        *,
        pool: CpuPool | None = None,
        isa: str | None = None,
    ) -> None:
        check_cpu_tensor("weight", weight)
        if weight.dim() != 2:
            raise ValueError(f"weight must be a matrix, got shape {list(weight.shape)}")
        self._allocate(format, weight.shape, pool, isa)
        weight = weight.resolve_neg().contiguous()
        if not self.native.pack(
            (address("weight", weight), DTYPE_CODES[weight.dtype], self.shape[1])
        ):
            raise ValueError("weight has a value that is not finite")

    def _allocate(
        self, format: str, shape: torch.Size, pool: CpuPool | None, isa: str | None
    ) -> None:
        check_choice("format", format, FLOAT_PACKED_FORMATS)
        self.format, self.shape, self.pool = format, shape, pool_or_default(pool)
        code = WEIGHT_FORMATS[format].code
        self.native = _native.Matrix(code, *shape, find_isa(isa).name, self.pool.native)
        self._handle = ops.new_handle(self)

    @classmethod
    def from_bytes(
        cls, data: torch.Tensor, format: str, shape: tuple[int, int], *, pool: CpuPool | None = None
    ) -> Self:
        """Copies what `to_bytes` gave."""
        check_choice("format", format, FLOAT_PACKED_FORMATS)
        check_cpu_tensor("data", data, [torch.uint8])
        check_shape("data", data, (packed_bytes(format, *shape),))
        matrix, data = cls.__new__(cls), data.contiguous()
        matrix._allocate(format, torch.Size(shape), pool, None)
        matrix.native.import_expert(0, address("data", data))
        return matrix

    def to_bytes(self) -> torch.Tensor:
        """The strips in order, which are the same on every ISA."""
        data = torch.empty(packed_bytes(self.format, *self.shape), dtype=torch.uint8, device="cpu")
        self.native.export_expert(0, data.data_ptr())
        return data

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if not modes.is_intercepted():
            return ops.forbid_gradient(_NO_GRADIENT, self._multiply(x), x)
        handle = ops.in_graph(self._handle)
        y: torch.Tensor = torch.ops.moekit.packed_product(handle, x, self.shape[0])
        return y

    def _multiply(self, x: torch.Tensor) -> torch.Tensor:
        check_cpu_tensor("x", x)
        rows, columns = self.shape
        if x.shape[-1:] != (columns,):
            raise ValueError(f"x must have shape [..., {columns}], got {list(x.shape)}")
        x, y = x.resolve_neg().contiguous(), x.new_empty((*x.shape[:-1], rows))
        if x.numel():
            source = address("x", x), DTYPE_CODES[x.dtype], columns
            self.native.multiply(source, x.numel() // columns, y.data_ptr())
        return y

    def dequantize(self) -> torch.Tensor:
        """The weights that the product really computes with, in float32."""
        weight = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        self.native.unpack(0, [address("weight", weight)])
        return weight
