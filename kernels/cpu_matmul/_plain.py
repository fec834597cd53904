"""The product with weights that are read in place, not packed."""

import torch

from moekit.kernels._native import cpu_matmul as _native
from moekit.kernels.base.cpu import CpuPool, find_isa
from moekit.kernels.formats import DTYPE_CODES

DOT_COLUMNS: int = _native.DOT_COLUMNS


def multiply_plain(pool: CpuPool, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T`. The caller checks that `weight` is contiguous bf16 that fits `x`."""
    rows, columns = weight.shape
    x, y = x.contiguous(), x.new_empty((*x.shape[:-1], rows))
    if x.numel():
        source = x.data_ptr(), DTYPE_CODES[x.dtype], columns
        matrix = find_isa().name, weight.data_ptr(), rows, columns
        _native.multiply_plain(pool.native, *matrix, source, x.numel() // columns, y.data_ptr())
    return y
