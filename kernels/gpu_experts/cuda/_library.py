"""The functions of the CUDA library that need nothing of Hopper."""

import ctypes
import functools
import struct
from pathlib import Path
from typing import NamedTuple

from moekit.kernels.base.cuda.library import Library, address, fields
from moekit.kernels.formats import CUSTOM_FIELDS, DTYPE_CODES, FP8, WEIGHT_FORMATS
from moekit.kernels.gpu_experts._weights import Matrix

PATH = Path(__file__).parents[1] / "libgpu_experts.so"
# As in matrix.cuh.
FP8_BY_FP8 = "fp8 by fp8"
FORMAT_CODES = {FP8: -1, FP8_BY_FP8: -2} | {name: row.code for name, row in WEIGHT_FORMATS.items()}
CUSTOM = " ".join(CUSTOM_FIELDS)


# fmt: off
class MatrixFields(ctypes.Structure):
    _fields_ = fields("data scales bias",
        ints="format rows columns parts scale_type table0 table1 table2 table3")


LIBRARY = Library(
    PATH,
    sizes=fields(ints="format columns record work stage arch"),
    prepare=fields("input expert_ids records table",
        ints="dtype format is_first rows columns stride id_bytes slots experts threads ready"),
    combine=fields("rows expert_ids weights out",
        ints="dtype weights_dtype id_bytes tokens top_k experts columns stride"),
    decode=[("matrix", MatrixFields), *fields("input expert_ids weights output",
        ints="input_dtype weights_dtype output_dtype activation id_bytes tokens top_k experts "
        "stride teams team_warps splits stages", floats=CUSTOM)],
    tiled=[("matrix", MatrixFields), *fields("records expert_ids table output",
        ints="activation is_first is_wide id_bytes slots slots_per_record experts ready",
        floats=CUSTOM)],
)
# fmt: on

_pack = struct.Struct("3P5i16B").pack


@functools.lru_cache(maxsize=64)
def _levels(format: str, table: tuple[int, ...]) -> bytes:
    """The table as `GroupCode` in formats/layout.h has it."""
    zero = {"group4": 16, "group4_wide": 128}.get(format)
    return bytes(level + zero for level in table) if zero else bytes(16)


def matrix_bytes(m: Matrix, format: str) -> bytes:
    return _pack(
        m.data.data_ptr(), address(m.scales), address(m.bias), FORMAT_CODES[format], m.rows,
        m.columns, m.parts, DTYPE_CODES[m.scale_type], *_levels(m.format, m.table),
    )  # fmt: skip


class RowSizes(NamedTuple):
    record: int  # The bytes of a row that has been rounded for a format.
    work: int  # The shared memory that rounding it takes.
    stage: int  # That for one warp's step of weights in decode.cu.


@functools.cache
def row_sizes(format: str, columns: int, device: int) -> RowSizes:
    sizes = LIBRARY.query("sizes", device, format=FORMAT_CODES[format], columns=columns)
    return RowSizes(sizes.record, sizes.work, sizes.stage)


@functools.cache
def has_fp8_mma(device: int) -> bool:
    """Hopper has the instruction, but runs it by converting both operands to float16."""
    return LIBRARY.query("sizes", device, format=FORMAT_CODES[FP8]).arch not in (80, 90)


@functools.cache
def declines(device: int) -> str | None:
    return LIBRARY.declines(lambda: row_sizes(FP8, 1, device))
