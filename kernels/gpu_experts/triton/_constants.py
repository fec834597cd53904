"""What the kernels are told about a matrix as they compile, and the rotated formats' constants."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from moekit.kernels._native import cpu_matmul as native
from moekit.kernels.formats import FP8, WEIGHT_FORMATS
from moekit.kernels.gpu_experts._weights import DEPTH_STEP, STRIP_ROWS, Matrix

_LEVEL_ZEROS = {"group4": 16, "group4_wide": 128}  # As in formats/layout.h.


class Layout(NamedTuple):
    """A `Matrix` without its tensors. fp8's rows are dealt into strips as the others' are."""

    format: str
    rows: int
    parts: int
    depth: int
    width: int  # Of the rows that it multiplies, once they are padded.
    strips: int
    expert_bytes: int
    strip_bytes: int
    lines_offset: int
    is_rotated: bool
    has_bf16_scales: bool
    owned: int  # The adjacent columns that one lane decodes.


@functools.cache
def _layout(
    format: str,
    rows: int,
    columns: int,
    parts: int,
    depth: int,
    strips: int,
    expert_bytes: int,
    scale_type: torch.dtype,
) -> Layout:
    bits = 8 if format == FP8 else WEIGHT_FORMATS[format].bits
    strip_bytes = expert_bytes // strips
    return Layout(
        *(format, rows, parts, depth, -(-columns // DEPTH_STEP) * DEPTH_STEP, strips),
        *(expert_bytes, strip_bytes, strip_bytes - STRIP_ROWS * depth * bits // 8),
        is_rotated=format in ("int8", "int4"),
        has_bf16_scales=scale_type == torch.bfloat16,
        owned=16 if format == FP8 else max(32 // bits, 4),
    )


def layout_of(matrix: Matrix) -> Layout:
    return _layout(
        *(matrix.format, matrix.rows, matrix.columns, matrix.parts, matrix.depth, matrix.strips),
        *(matrix.data.shape[1:].numel(), matrix.scale_type),
    )


@functools.cache
def tables(format: str, table: tuple[int, ...], device: torch.device) -> Tensor | None:
    """Words 0 to 7 are each nibble's shift, 8 and 9 the address of word 12, and levels follow.

    The levels are unsigned bytes, 16 to a table. Those from -8 to 7 are computed instead.
    """
    if format == "int4":
        levels = bytearray(native.INT4_TABLES)
    elif format in _LEVEL_ZEROS and table != tuple(range(-8, 8)):
        levels = bytearray(level + _LEVEL_ZEROS[format] for level in table)
    elif format == "group4_zero":
        levels = bytearray()
    else:
        return None
    words = torch.empty(12 + len(levels) // 4, dtype=torch.uint32, device=device)
    head = struct.pack("8IQ8x", *range(0, 32, 4), words[12:].data_ptr())
    return words.copy_(torch.frombuffer(bytearray(head + levels), dtype=torch.uint32))


@functools.cache
def rotation(device: torch.device, depth: int, block: int) -> tuple[Tensor, Tensor]:
    """The signs, and one matrix for all the mixing of steps, padded to a multiple of `block`.

    The matrix also has the factor that makes the transform within a step orthonormal.
    """
    signs = torch.tensor(native.ROTATION_SIGNS, dtype=torch.float64, device="cpu")
    steps = depth // DEPTH_STEP
    hadamard = signs.new_ones(1, 1)
    while 2 * len(hadamard) <= steps:
        hadamard = torch.kron(signs.new_tensor([[1, 1], [1, -1]]), hadamard) / 2**0.5
    window = len(hadamard)
    mixer = torch.diag(signs.new_full((-(-steps // block) * block,), DEPTH_STEP**-0.5))
    for first in sorted({0, steps - window}):
        mixed = mixer[first : first + window]
        mixed[:] = hadamard @ (signs.repeat(window // len(signs) + 1)[:window, None] * mixed)
    return signs.to(device, torch.float32), mixer.to(device, torch.float32)
