"""The "cuda" back end: `mma.sync` kernels for any GPU since Ampere."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from moekit.kernels.base.cuda.library import address
from moekit.kernels.formats import DTYPE_CODES, FP8
from moekit.kernels.gpu_experts._weights import DEPTH_STEP, STRIP_ROWS, Matrix, Weights
from moekit.kernels.gpu_experts.cuda import _library
from moekit.kernels.gpu_experts.cuda._library import FORMAT_CODES, LIBRARY, matrix_bytes, row_sizes
from moekit.kernels.gpu_moe.shared import activation_fields, sort

# What the consumer GPUs give a block, less 3 KB of static arrays.
_MAX_SHARED_BYTES = 96 * 1024
# As in decode.cu and schedule.cuh.
_MAX_WARPS, _MAX_STAGES = 16, 6
_NARROW_SLOTS = 32

# The rest were measured on an H200.
_MAX_DECODE_SLOTS = 16
# In a block of gate and up. Its warps leave registers for a block of down.
_MAX_DECODE_STRIPS, _FIRST_WARPS = 6, 12
# The rows for each expert, on average, above which wide tiles are faster.
_MAX_NARROW_ROWS = 64
# Above this many rows, `prepare` has blocks enough, and each is smaller.
_FEW_ROWS = 512


class _Block(NamedTuple):
    """The shape of a block of decode.cu."""

    teams: int
    team_warps: int
    splits: int
    stages: int


def declines(weights: Weights, x: Tensor) -> str | None:
    if not x.is_cuda or x.dtype not in (torch.bfloat16, torch.float16):
        return "needs bf16 or fp16 CUDA tensors"
    device = x.get_device()
    if reason := _library.declines(device):
        return reason
    for m in (weights.gate_up, weights.down):
        if m.format == "bf16":
            return "needs quantised weights"
        if row_sizes(m.format, m.columns, device).work > _MAX_SHARED_BYTES:
            return f"cannot rotate a row of {m.columns} values in shared memory"
    return None


def forward(
    weights: Weights, x: Tensor, expert_ids: Tensor, routing_weights: Tensor, out: Tensor
) -> None:
    if blocks := _decode_blocks(weights, expert_ids):
        _decode(weights, x, expert_ids, routing_weights, out, *blocks)
    else:
        _tiled(weights, x, expert_ids, routing_weights, out)


@functools.cache
def _processors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _outputs(m: Matrix) -> int:
    """The length of a row of the product, with its padding."""
    return m.strips * STRIP_ROWS // m.parts


def _decode_blocks(weights: Weights, ids: Tensor) -> tuple[_Block, _Block] | None:
    """The blocks of decode.cu's two launches, or None where tiled.cu is the better choice."""
    (tokens, top_k), device = ids.shape, ids.get_device()
    slots, processors = tokens * top_k, _processors(device)
    gate_up, down = weights.gate_up, weights.down
    # With half as many bytes to read, a 4-bit layer gains more from having only two launches.
    rounds = 1 if gate_up.format in (FP8, "int8") else 2
    # It reads an expert again for each of its slots.
    if slots > rounds * _MAX_DECODE_SLOTS or (tokens > 1 and 4 * slots > weights.num_experts):
        return None
    # More blocks would each round the input again, and tiled.cu would have enough.
    if tokens * down.strips > rounds * processors or top_k > _MAX_WARPS:
        return None

    def block(m: Matrix, teams: int, warps: int, records: int, splits: int) -> _Block | None:
        sizes, team_warps = row_sizes(m.format, m.columns, device), warps // teams
        room = _MAX_SHARED_BYTES - records * (sizes.record + sizes.work)
        needed = -(-m.depth // (DEPTH_STEP * team_warps * splits))
        stages = min(_MAX_STAGES, needed, room // (teams * team_warps * sizes.stage))
        return _Block(teams, team_warps, splits, stages) if stages >= min(2, needed) else None

    teams = min(_MAX_DECODE_STRIPS, -(-slots * gate_up.strips // processors))
    can_split = 2 * tokens * down.strips <= processors and down.depth % (2 * DEPTH_STEP) == 0
    first = block(gate_up, teams, _FIRST_WARPS, 1, 1)
    second = block(down, top_k, _MAX_WARPS, top_k, 2 if can_split else 1)
    return (first, second) if first and second else None


def _decode(
    weights: Weights, x: Tensor, ids: Tensor, routing_weights: Tensor, out: Tensor, *blocks: _Block
) -> None:
    (tokens, top_k), stride = ids.shape, _outputs(weights.gate_up)
    hidden = x.new_empty(tokens * top_k, stride, dtype=torch.bfloat16)
    products = (weights.gate_up, x, None, hidden), (weights.down, hidden, routing_weights, out)
    for (m, source, factors, result), block in zip(products, blocks, strict=True):
        LIBRARY.call(
            "decode", x.get_device(), matrix=matrix_bytes(m, m.format), input=source.data_ptr(),
            expert_ids=ids.data_ptr(), weights=address(factors), output=result.data_ptr(),
            input_dtype=DTYPE_CODES[source.dtype], weights_dtype=DTYPE_CODES[routing_weights.dtype],
            output_dtype=DTYPE_CODES[result.dtype], id_bytes=ids.itemsize, tokens=tokens,
            top_k=top_k, experts=weights.num_experts, stride=stride, **block._asdict(),
            **activation_fields(weights.activation),
        )  # fmt: skip


def _new_schedule(ids: Tensor, experts: int) -> Tensor:
    """Room for a `Schedule` of schedule.cuh."""
    slots = ids.numel()
    tiles = min(slots, experts + slots // _NARROW_SLOTS)
    return ids.new_empty(2 + tiles * (2 + _NARROW_SLOTS) + slots, dtype=torch.int32)


def _tiled(weights: Weights, x: Tensor, ids: Tensor, routing_weights: Tensor, out: Tensor) -> None:
    (tokens, top_k), experts, device = ids.shape, weights.num_experts, x.get_device()
    slots = tokens * top_k
    # The schedule of narrow tiles is made with a count for each expert in shared memory.
    is_wide = slots > _MAX_NARROW_ROWS * experts or 4 * experts >= _MAX_SHARED_BYTES
    table = sort(ids, experts).table if is_wide else _new_schedule(ids, experts)
    routing = {"id_bytes": ids.itemsize, "experts": experts}
    # With narrow tiles, a slot's progress counts its strips of gate and up.
    ready = 0 if is_wide else weights.gate_up.strips
    # The kernels overlap, so none may get memory that an earlier one has used.
    in_use: list[Tensor] = []

    def multiply(m: Matrix, rows: Tensor, is_first: bool) -> Tensor:
        by_fp8 = is_wide and m.format == FP8 and _library.has_fp8_mma(device)
        format = _library.FP8_BY_FP8 if by_fp8 else m.format
        size = row_sizes(format, m.columns, device).record
        records = rows.new_empty(len(rows), size, dtype=torch.uint8)
        chunks = 1 if len(rows) <= _FEW_ROWS else 3
        in_use.extend((rows, records))
        LIBRARY.call(
            "prepare", device, input=rows.data_ptr(), expert_ids=ids.data_ptr(),
            records=records.data_ptr(), table=0 if is_wide else table.data_ptr(),
            dtype=DTYPE_CODES[rows.dtype], format=FORMAT_CODES[format], is_first=is_first,
            rows=len(rows), columns=m.columns, stride=rows.shape[1], slots=slots, **routing,
            threads=32 * min(16, -(-m.depth // (256 * chunks))), ready=ready,
        )  # fmt: skip
        product = rows.new_empty(slots, _outputs(m), dtype=torch.bfloat16)
        LIBRARY.call(
            "tiled", device, matrix=matrix_bytes(m, format), records=records.data_ptr(),
            expert_ids=ids.data_ptr(), table=table.data_ptr(), output=product.data_ptr(),
            is_first=is_first, is_wide=is_wide, slots=slots, **routing,
            slots_per_record=top_k if is_first else 1, ready=ready and ready + 1,
            **activation_fields(weights.activation),
        )  # fmt: skip
        return product

    rows = multiply(weights.down, multiply(weights.gate_up, x, True), False)
    LIBRARY.call(
        "combine", device, rows=rows.data_ptr(), expert_ids=ids.data_ptr(),
        weights=routing_weights.data_ptr(), out=out.data_ptr(), dtype=DTYPE_CODES[out.dtype],
        weights_dtype=DTYPE_CODES[routing_weights.dtype], tokens=tokens, top_k=top_k,
        columns=out.shape[1], stride=rows.shape[1], **routing,
    )  # fmt: skip
