"""The kernels' sizes. They follow from rules, so a first call never searches.

All fit in the 99 KB of shared memory that every GPU since Ampere has.
"""

from typing import NamedTuple

import torch

from moekit.kernels.formats import FP8
from moekit.kernels.gpu_experts.triton._constants import Layout
from moekit.kernels.gpu_moe.triton.launch import major_capability

# The most columns that one program rotates. Only if that is a whole row can it find one scale.
MAX_ROTATED = 4096


class Blocks(NamedTuple):
    warps: int
    BK: int
    stages: int


def power_of_2(number: float, lowest: int, highest: int) -> int:
    """The first that is at least `number`, within these bounds."""
    while lowest < min(number, highest):
        lowest *= 2
    return lowest


def skips_sort(tokens: int, slots: int, experts: int) -> bool:
    """Without a sort, an expert is read again for each of its slots."""
    return tokens == 1 or slots <= min(32, experts // 4)


def tile_rows(x: torch.Tensor, slots: int, experts: int, layout: Layout) -> int:
    """Twice the mean, so that few experts need a second tile and are decoded again."""
    most = 128 if major_capability(x.device) == 9 and layout.format != FP8 else 64
    if x.dtype == torch.float32:
        most = 16
    return power_of_2(min(len(x), 2 * slots / experts), 8, most)


def operand_type(layout: Layout, dtype: torch.dtype) -> torch.dtype:
    """What a product multiplies in. For int8 the weights take half the instructions to decode."""
    is_rounded = layout.is_rotated and layout.width <= MAX_ROTATED and dtype != torch.float32
    return torch.int8 if is_rounded else dtype


def run(rows: int, dtype: torch.dtype, device: torch.device) -> int:
    """The adjacent columns that a lane gives to one wgmma or mma.sync, as Triton lays them out."""
    words = 1 if rows >= 16 and major_capability(device) == 9 else 2
    return words * (4 if dtype == torch.int8 else 2)


def _for_float32(layout: Layout) -> Blocks:
    return Blocks(2, 128 if layout.format == FP8 else 64, 1)


def for_tile(layout: Layout, rows: int, dtype: torch.dtype) -> Blocks:
    # Four warps give 64 activations, which is what `operand_order` reorders at a time for fp8.
    if dtype == torch.float32:
        return _for_float32(layout)._replace(warps=4)
    # A block of fp8 has one scale. Otherwise a short block leaves registers for the tall tile.
    if layout.format == FP8 or rows < 32:
        return Blocks(4, 128, 3)
    return Blocks(4, 64, 3 if layout.format == "bf16" else 4)


def for_slot(layout: Layout, slots: int, dtype: torch.dtype) -> Blocks:
    if dtype == torch.float32:
        return _for_float32(layout)
    # Decoding int4 to bytes is so quick that one warp keeps up, given longer blocks.
    if layout.format == "int4" and dtype == torch.int8 and slots * layout.strips >= 1024:
        return Blocks(1, 256, 3)
    # A row is split only as far as it takes to give the GPU a thousand warps.
    warps = power_of_2(1024 / (slots * layout.strips), 2 if layout.depth >= 2048 else 1, 4)
    return Blocks(warps, 128, 4 if layout.owned == 8 else 3)


def rows_a_program(rows: int) -> int:
    """Rows that one program prepares share the making of the rotation's matrices."""
    return 1 if rows < 4096 else 4
