"""A packed matrix and its product, which the CPU's expert and dense layers are built on."""

from moekit.kernels.cpu_matmul._feedback import error_shares, pack_with_feedback
from moekit.kernels.cpu_matmul._matrix import MAX_SIDE, PackedMatrix, multiply_plain, packed_bytes

__all__ = [
    "MAX_SIDE",
    "PackedMatrix",
    "error_shares",
    "multiply_plain",
    "pack_with_feedback",
    "packed_bytes",
]
