"""A layer's tensors on the device, as the back ends read them."""

import dataclasses

import torch
from torch import Tensor

from moekit.kernels.formats import FP8
from moekit.kernels.formats.fp8 import BLOCK

# As in formats/layout.h.
STRIP_ROWS = 32
DEPTH_STEP = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """Every expert's gate and up, or every expert's down. The tensors are contiguous.

    Attributes:
        format: "fp8", or a row of formats/weight_formats.def.
        rows, columns: Of one part of one expert, without padding.
        parts: 2 for gate and up; 1 for down, and for an up that has no gate.
        data: For fp8, e4m3 `[E, parts * rows, depth]`, with the gate's rows first. Otherwise uint8
            `[E, bytes]`: the strips of formats/layout.h. It is aligned to 16 bytes.
        scales: For fp8, float32 `[E, parts, ceil(rows / 128), depth / 128]`. Otherwise None.
        table: The 16 signed levels of group4 and group4_wide.
        scale_type: Of a group format's 16-bit scales and offsets.
        bias: float32 `[E, parts * rows]`, with the gate's rows first, or None.
    """

    format: str
    rows: int
    columns: int
    parts: int
    data: Tensor
    scales: Tensor | None
    table: tuple[int, ...]
    scale_type: torch.dtype
    bias: Tensor | None

    @property
    def depth(self) -> int:
        """The length of a row with its padding."""
        step = BLOCK if self.format == FP8 else DEPTH_STEP
        return -(-self.columns // step) * step

    @property
    def strips(self) -> int:
        """Of one expert. fp8 has none."""
        return -(-self.rows * self.parts // STRIP_ROWS)

    @property
    def strip_bytes(self) -> int:
        return self.data.shape[1] // self.strips


@dataclasses.dataclass(frozen=True, eq=False)
class Weights:
    """The two matrices may differ in format, but either both are fp8 or neither is."""

    gate_up: Matrix
    down: Matrix
    activation: str

    @property
    def num_experts(self) -> int:
        return self.down.data.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.down.rows

    @property
    def intermediate_size(self) -> int:
        return self.down.columns

    @property
    def device(self) -> torch.device:
        return self.down.data.device
