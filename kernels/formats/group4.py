"""Weights that are already in 4-bit groups."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Group4(NamedTuple):
    """A matrix whose weights are `table[code] * scale`, which format "group4" keeps unchanged.

    Attributes:
        codes: uint8 `[rows, columns / 2]`, with the even column in the low nibble.
        scales: float16 or bfloat16 `[rows, columns / 32]`; one type for a whole layer.
        table: 16 integers from -16 to 15; one table for a whole layer.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    table: Sequence[int]
