"""The "cuda" back end: `mma.sync` kernels for any GPU since Ampere."""

import functools
import types

import torch
from torch import Tensor

from moekit.kernels.base.cuda.library import address
from moekit.kernels.formats import DTYPE_CODES, FP8
from moekit.kernels.gpu_experts._weights import STRIP_ROWS, Matrix, Weights
from moekit.kernels.gpu_experts.cuda import _library
from moekit.kernels.gpu_experts.cuda._library import FORMAT_CODES, LIBRARY, matrix_bytes, row_sizes
from moekit.kernels.gpu_moe.shared import activation_fields, sort

# As in launch.cuh, decode.cu and tiled.cu.
_MAX_SHARED_BYTES = 96 * 1024
_MAX_DECODE_WARPS = 16
_NARROW_TILE, _WIDE_TILE = 32, 128

K = types.SimpleNamespace(
    decode_slots=16, up_warps=8, down_warps=16, splits=0, decode=1 + 2 + 8, unsorted=512,
    wide_from=40, stages=3, wide_stages=4, tiled=1, prepare_chunks=0, e4m3=0,
)  # fmt: skip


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
    run = _decode if _suits_decode(weights, expert_ids) else _tiled
    run(weights, x, expert_ids, routing_weights, out)


@functools.cache
def _processors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _outputs(m: Matrix) -> int:
    """The length of a row of the product, with its padding."""
    return m.strips * STRIP_ROWS // m.parts


def _suits_decode(weights: Weights, ids: Tensor) -> bool:
    """decode.cu reads an expert again for each of its slots, and a block rounds its own inputs."""
    (tokens, top_k), device = ids.shape, ids.get_device()
    slots = tokens * top_k
    if slots > K.decode_slots or (tokens > 1 and 4 * slots > weights.num_experts):
        return False
    return top_k <= _MAX_DECODE_WARPS and all(
        teams * sum(row_sizes(m.format, m.columns, device)) <= _MAX_SHARED_BYTES
        for m, teams in ((weights.gate_up, 1), (weights.down, top_k))
    )


def _decode(weights: Weights, x: Tensor, ids: Tensor, routing_weights: Tensor, out: Tensor) -> None:
    gate_up, down, (tokens, top_k), device = weights.gate_up, weights.down, ids.shape, x.get_device()
    stride = _outputs(gate_up)
    hidden = x.new_empty(tokens * top_k, stride, dtype=torch.bfloat16)
    launch = functools.partial(
        LIBRARY.call, "decode", device, expert_ids=ids.data_ptr(), id_bytes=ids.itemsize,
        weights_dtype=DTYPE_CODES[routing_weights.dtype], tokens=tokens, top_k=top_k,
        experts=weights.num_experts, stride=stride, knobs=K.decode,
        **activation_fields(weights.activation),
    )  # fmt: skip
    launch(
        matrix=matrix_bytes(gate_up, gate_up.format), input=x.data_ptr(), input_dtype=DTYPE_CODES[x.dtype],
        weights=0, output=hidden.data_ptr(), output_dtype=DTYPE_CODES[hidden.dtype],
        next=down.data.data_ptr(), next_bytes=down.data.nbytes // weights.num_experts, team_warps=K.up_warps, splits=1,
    )  # fmt: skip
    launch(
        matrix=matrix_bytes(down, down.format), input=hidden.data_ptr(), input_dtype=DTYPE_CODES[hidden.dtype],
        weights=routing_weights.data_ptr(), output=out.data_ptr(),
        output_dtype=DTYPE_CODES[out.dtype], next=0, next_bytes=0,
        team_warps=max(1, K.down_warps // top_k),
        splits=K.splits or (2 if tokens * down.strips < _processors(device) * 3 // 4 else 1),
    )  # fmt: skip


def _tiled(weights: Weights, x: Tensor, ids: Tensor, routing_weights: Tensor, out: Tensor) -> None:
    (tokens, top_k), experts, device = ids.shape, weights.num_experts, x.get_device()
    slots = tokens * top_k
    table = sort(ids, experts).table if slots > K.unsorted else None
    is_wide = slots > K.wide_from * experts
    routing = {"id_bytes": ids.itemsize, "experts": experts}

    def multiply(m: Matrix, rows: Tensor, is_first: bool) -> Tensor:
        by_fp8 = is_wide and m.format == FP8 and (K.e4m3 or _library.has_fp8_mma(device))
        format = _library.FP8_BY_FP8 if by_fp8 else m.format
        size = row_sizes(format, m.columns, device).record
        records = rows.new_empty(len(rows), size, dtype=torch.uint8)
        chunks = K.prepare_chunks or (1 if len(rows) <= 512 else 3)
        LIBRARY.call(
            "prepare", device, input=rows.data_ptr(), expert_ids=0 if is_first else ids.data_ptr(),
            records=records.data_ptr(), dtype=DTYPE_CODES[rows.dtype], format=FORMAT_CODES[format],
            rows=len(rows), columns=m.columns, stride=rows.shape[1], **routing,
            threads=32 * min(16, -(-m.depth // (256 * chunks))),
        )  # fmt: skip
        product = rows.new_empty(slots, _outputs(m), dtype=torch.bfloat16)
        LIBRARY.call(
            "tiled", device, matrix=matrix_bytes(m, format), records=records.data_ptr(),
            expert_ids=ids.data_ptr(), table=address(table), output=product.data_ptr(),
            is_activated=is_first, slots=slots, slots_per_record=top_k if is_first else 1,
            tile_tokens=_WIDE_TILE if is_wide else _NARROW_TILE,
            stages=K.wide_stages if is_wide else K.stages, knobs=0 if is_wide else K.tiled,
            **routing, **activation_fields(weights.activation),
        )  # fmt: skip
        return product

    rows = multiply(weights.down, multiply(weights.gate_up, x, True), False)
    LIBRARY.call(
        "combine", device, rows=rows.data_ptr(), expert_ids=ids.data_ptr(),
        weights=routing_weights.data_ptr(), out=out.data_ptr(), dtype=DTYPE_CODES[out.dtype],
        weights_dtype=DTYPE_CODES[routing_weights.dtype], tokens=tokens, top_k=top_k,
        columns=out.shape[1], stride=rows.shape[1], **routing,
    )  # fmt: skip
