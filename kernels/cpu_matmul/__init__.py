"""A packed matrix and its product, which the CPU's expert and dense layers are built on."""

from moekit.kernels.cpu_matmul._matrix import MAX_SIDE, PackedMatrix, packed_bytes
from moekit.kernels.cpu_matmul._plain import DOT_COLUMNS, multiply_plain

__all__ = ["DOT_COLUMNS", "MAX_SIDE", "PackedMatrix", "multiply_plain", "packed_bytes"]
