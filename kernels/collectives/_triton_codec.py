"""The GPU counterpart of codec_kernel.h. Both give the same bits, NaN's payload aside."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton
import triton.language as tl

from moekit.kernels.collectives.wire_formats import BLOCK, CODES, OPS, ceil_div

if TYPE_CHECKING:
    from moekit.kernels.collectives.codec import Job

_INT8, _E4M3 = tl.constexpr(0), tl.constexpr(1)
_SUM, _MAX = tl.constexpr(0), tl.constexpr(1)
_MAGNITUDE = tl.constexpr(0x7FFFFFFF)
_INFINITY = tl.constexpr(0x7F800000)
_NAN = tl.constexpr(0x7FC00000)
_SMALLEST_NORMAL = tl.constexpr(0x00800000)
# Ada has fp8 instructions too, but there Triton converts through fp16, which rounds twice.
_NATIVE_FROM = (9, 0)


class Tile(NamedTuple):
    values: int
    warps: int
    run: int  # Neighbouring values that one thread holds.


@triton.jit
def _bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _from_e8m0(exponent: tl.tensor) -> tl.tensor:
    return _float(tl.where(exponent == 255, _NAN, tl.maximum(exponent << 23, 1 << 22)))


@triton.jit
def _decode(codes: tl.tensor, CODE: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    if CODE == _INT8:
        # 2**23 + 128 + code, less 2**23 + 128. The conversion instruction is too slow for HBM.
        value = _float(codes.to(tl.int32) ^ 0x4B000080) - 8388736.0
    elif CODE != _E4M3:
        value = (codes.to(tl.int16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif NATIVE:
        value = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        wide = codes.to(tl.int32)
        half = tl.where((wide & 127) == 127, 0x7E00, ((wide & 127) << 7) | ((wide & 128) << 8))
        value = half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return value


@triton.jit
def _encode(value: tl.tensor, CODE: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Rounds to even and saturates."""
    if CODE == _INT8:
        codes = _bits(value + 12582912.0).to(tl.uint8)  # 1.5 * 2**23
    elif NATIVE:
        codes = value.to(tl.float8e4nv if CODE == _E4M3 else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        SHIFT: tl.constexpr = 20 if CODE == _E4M3 else 21
        REBIAS: tl.constexpr = (120 if CODE == _E4M3 else 112) << 23
        LARGEST: tl.constexpr = ((126 if CODE == _E4M3 else 123) << SHIFT) + REBIAS
        STEP_COUNTER: tl.constexpr = 16384.0 if CODE == _E4M3 else 128.0
        magnitude = tl.minimum(_bits(value) & _MAGNITUDE, LARGEST)
        subnormal = _bits(_float(magnitude) + STEP_COUNTER) & 127
        normal = (magnitude - REBIAS + (1 << (SHIFT - 1)) - 1 + ((magnitude >> SHIFT) & 1)) >> SHIFT
        unsigned = tl.where(magnitude < REBIAS + _SMALLEST_NORMAL, subnormal, normal)
        codes = (unsigned | ((_bits(value) >> 24) & 128)).to(tl.uint8)
    return codes


@triton.jit
def _read_packet(
    codes: tl.tensor,
    scales: tl.tensor,
    live: tl.tensor,
    CODE: tl.constexpr,
    MX: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    if MX:
        scale = _from_e8m0(tl.load(scales, live, other=0).to(tl.int32))
    else:
        scale = tl.load(scales.to(tl.pointer_type(tl.float32)), live, other=0.0)
    return _decode(tl.load(codes, live[:, None], other=0), CODE, NATIVE) * scale[:, None]


@triton.jit
def _write_packet(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    live: tl.tensor,
    CODE: tl.constexpr,
    MX: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """Returns what quantising lost. A group that is not finite gets zeros and a NaN scale."""
    # As integers, magnitudes keep their order, and NaN is the largest.
    amax = tl.max(_bits(values) & _MAGNITUDE, axis=1)
    finite = amax < _INFINITY
    amax = tl.where(finite, amax, 0)
    if MX:
        exponent = tl.maximum((amax >> 23) - (8 if CODE == _E4M3 else 15), 0)
        scale, inverse = _from_e8m0(exponent), _float((254 - exponent) << 23)
        tl.store(scales, tl.where(finite, exponent, 255).to(tl.uint8), live)
    else:
        LARGEST: tl.constexpr = 127 if CODE == _INT8 else (448 if CODE == _E4M3 else 57344)
        scale = _float(tl.maximum(_bits(_float(amax) * (1.0 / LARGEST)), _SMALLEST_NORMAL))
        inverse = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
        tl.store(scales.to(tl.pointer_type(tl.int32)), tl.where(finite, _bits(scale), _NAN), live)
    values = tl.where(finite[:, None], values, 0.0)
    encoded = _encode(values * inverse[:, None], CODE, NATIVE)
    tl.store(codes, encoded, live[:, None])
    return values - _decode(encoded, CODE, NATIVE) * scale[:, None]


@triton.jit
def _read_dense(pointers: tl.tensor, present: tl.tensor, whole: tl.tensor) -> tl.tensor:
    # A mask whose edge may fall anywhere would make every load one value wide.
    if whole:  # noqa: SIM108
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, present, other=0.0)
    return values.to(tl.float32)


@triton.jit
def _write_dense(
    pointers: tl.tensor,
    values: tl.tensor,
    present: tl.tensor,
    whole: tl.tensor,
    NATIVE: tl.constexpr,
) -> None:
    if pointers.dtype.element_ty == tl.bfloat16 and not NATIVE:
        bits = tl.where(values == values, _bits(values), _NAN)
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)
        narrow = rounded.to(tl.bfloat16, bitcast=True)
    else:
        narrow = values.to(pointers.dtype.element_ty)
    if whole:
        tl.store(pointers, narrow)
    else:
        tl.store(pointers, narrow, present)


@triton.jit(do_not_specialize=["groups", "groups_per_row", "whole_tiles", "skip"])
def _transcode(
    dense: tl.tensor,
    residual: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    groups: tl.tensor,
    groups_per_row: tl.tensor,
    whole_tiles: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    pitch: tl.tensor,
    skip: tl.tensor,
    factor: tl.tensor,
    CODE: tl.constexpr,
    MX: tl.constexpr,
    OP: tl.constexpr,
    SOURCES: tl.constexpr,
    ONE_ROW: tl.constexpr,
    NATIVE: tl.constexpr,
    TILE: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = 32 if MX else 128
    # Groups are counted through all rows, so that narrow rows fill a tile too.
    group = tl.program_id(0) * (TILE // GROUP) + tl.arange(0, TILE // GROUP)
    live = group < groups
    whole = tl.program_id(0) < whole_tiles
    row = tl.zeros_like(group) if ONE_ROW else group // groups_per_row
    group = (group - row * groups_per_row).to(tl.int64)
    row = row.to(tl.int64)
    if source is None:
        live &= row != skip
        first = tl.program_id(0) * (TILE // GROUP)
        whole &= (first >= (skip + 1) * groups_per_row) | (
            first + TILE // GROUP <= skip * groups_per_row
        )
    # One run length for codes and dense values, or they would change threads in shared memory.
    column = group[:, None] * GROUP + tl.max_contiguous(tl.arange(0, GROUP), RUN)[None, :]
    at = row[:, None] * width + column
    present = live[:, None] & (column < width) & (at < count)
    codes = row[:, None] * pitch + column
    scales = row * pitch + groups_per_row.to(tl.int64) * GROUP + group * (GROUP // 32)

    if target is None:
        values = _read_packet(source + codes, source + scales, live, CODE, MX, NATIVE)
    else:
        values = _read_dense(dense + at, present, whole)
    if residual is not None:
        values += _read_dense(residual + at, present, whole)
    if SOURCES > 1:
        UNROLL: tl.constexpr = SOURCES - 1 if SOURCES < 8 else 7
        # Without a target, packet 0 has been read and is the one to skip.
        for index in tl.range(0, SOURCES - 1, loop_unroll_factor=UNROLL):
            packet = source + (index + (index >= skip).to(tl.int64)) * pitch
            other = _read_packet(packet + codes, packet + scales, live, CODE, MX, NATIVE)
            if OP == _SUM:
                values += other
            else:
                wins = other > values if OP == _MAX else other < values
                values = tl.where(wins | (other != other), other, values)
    if target is None:
        _write_dense(dense + at, values * factor, present, whole, NATIVE)
    else:
        lost = _write_packet(values, target + codes, target + scales, live, CODE, MX, NATIVE)
        if residual is not None:
            _write_dense(residual + at, lost, present, whole, NATIVE)


@functools.cache
def _has_native_casts(device: torch.device) -> bool:
    """Triton's interpreter rounds fp8 and bf16 in other ways than the instructions do."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _NATIVE_FROM


def _tile(job: "Job") -> Tile:
    """The best of a sweep on an H200. A thread that reads more packets takes fewer values."""
    if job.source is None and job.residual is None:
        return Tile(4096, 4, 16)
    return Tile(2048 if job.sources <= 2 else 1024, 4, 8)


def _arguments(job: "Job", tile: Tile, native: bool) -> dict[str, Any]:
    groups_per_row = ceil_div(job.width, BLOCK) * (BLOCK // job.format.group)
    count = job.dense.numel()
    unpadded = job.rows == 1 or job.width % BLOCK == 0
    return {
        "dense": job.dense,
        "residual": job.residual,
        "source": job.source,
        "target": job.target,
        "groups": job.rows * groups_per_row,
        "groups_per_row": groups_per_row,
        "whole_tiles": count // tile.values if unpadded else 0,
        "width": job.width,
        "count": count,
        "pitch": job.pitch,
        "skip": job.skip,
        "factor": job.factor,
        "CODE": CODES.index(job.format.code),
        "MX": job.format.mx,
        "OP": OPS.index(job.op),
        "SOURCES": job.sources,
        "ONE_ROW": job.rows == 1,
        "NATIVE": native,
        "TILE": tile.values,
        "RUN": tile.run,
    }


def run(job: "Job") -> None:
    device, tile = job.dense.device, _tile(job)
    arguments = _arguments(job, tile, _has_native_casts(device))
    tiles = ceil_div(arguments["groups"] * job.format.group, tile.values)
    if tiles:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            # The goldens round each product before it is added.
            _transcode[(tiles,)](**arguments, num_warps=tile.warps, enable_fp_fusion=False)
