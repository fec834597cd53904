"""Weights that are already in 4-bit groups."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

GROUP_SIZE = 32
SCALE_BLOCK = 256


class Group4(NamedTuple):
    """A matrix whose weights are `table[code] * scale`, which format "group4" keeps unchanged.

    Attributes:
        codes: uint8 `[rows, columns / 2]`, with the even column in the low nibble.
        scales: float16 or bfloat16 `[rows, columns / 32]`; one type for a whole layer.
        table: 16 integers from -16 to 15; one table for a whole layer. Format "group4_wide"
            takes them from -128 to 127.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    table: Sequence[int]


class Group4Offset(NamedTuple):
    """A matrix whose weights are `code * scale + offset`, for format "group4_offset".

    Attributes:
        codes, scales: As in `Group4`.
        offsets: Of the shape and type of `scales`.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    offsets: torch.Tensor


class Group4Zero(NamedTuple):
    """A matrix whose weights are `(code - zero_point) * scale`, for format "group4_zero".

    Attributes:
        codes, scales: As in `Group4`.
        zero_points: uint8, of the shape of `scales`.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    zero_points: torch.Tensor


class Group4K(NamedTuple):
    """A matrix whose weights are `code * scale + offset`, for format "group4_k".

    Attributes:
        codes: As in `Group4`.
        multiples: uint8 `[rows, columns / 32, 2]`: each group's scale and offset, in their units.
        units: float16 `[rows, ceil(columns / 256), 2]`: of the scales and of the offsets.
    """

    codes: torch.Tensor
    multiples: torch.Tensor
    units: torch.Tensor


GroupMatrix = Group4 | Group4Offset | Group4Zero | Group4K

MATRIX_TYPES: dict[str, type[GroupMatrix]] = {
    "group4": Group4,
    "group4_wide": Group4,
    "group4_offset": Group4Offset,
    "group4_zero": Group4Zero,
    "group4_k": Group4K,
}


def nibbles(codes: torch.Tensor) -> torch.Tensor:
    """Splits each byte of the last axis, low half first."""
    return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
