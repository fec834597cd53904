"""The "hopper" back end: grouped GEMMs on wgmma, for calls with many tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from moekit.kernels.base.cuda.library import Library, address, fields
from moekit.kernels.formats import DTYPE_CODES, FP8, WEIGHT_FORMATS
from moekit.kernels.formats.fp8 import BLOCK
from moekit.kernels.gpu_experts._weights import Matrix, Weights
from moekit.kernels.gpu_experts.cuda import _mma
from moekit.kernels.gpu_experts.cuda._library import CUSTOM, PATH, MatrixFields, matrix_bytes
from moekit.kernels.gpu_moe.shared import Routing, activation_fields, capability, combine_into, sort

# fmt: off
LIBRARY = Library(
    PATH,
    hopper_round_fp8=fields("x rounded scales", ints="dtype tokens columns"),
    hopper_up_fp8=fields("x weights hidden x_scales weight_scales bias hidden_scales table",
        ints="activation slots experts depth width", floats=CUSTOM),
    hopper_down_fp8=fields("hidden weights result hidden_scales weight_scales bias table",
        ints="dtype slots experts depth width"),
    hopper_prepare=fields("inputs prepared scales real_rows",
        ints="format dtype rows columns threads"),
    hopper_multiply=[("matrix", MatrixFields), *fields("inputs input_scales result table",
        ints="dtype kind activation slots experts width", floats=CUSTOM)],
)
# fmt: on

_ROTATED = ("int8", "int4")
# `Result` in hopper_packed.cu.
_PRODUCT, _HIDDEN, _INTERLEAVED_HIDDEN = range(3)
# The rows for each expert, on average, from which these kernels beat the "cuda" back end's.
_FEWEST_ROWS = {FP8: 21, "int8": 22, "int4": 29}
_FEWEST_GROUP_ROWS = 40


class _Rows(NamedTuple):
    """A product's input, in the type and order that its format needs."""

    values: Tensor
    scales: Tensor | None


def declines(weights: Weights, x: Tensor) -> str | None:
    if x.is_cuda and capability(x.get_device()) not in (0, 90):
        return "needs a GPU of compute capability 9.0"
    return _mma.declines(weights, x)


def _has_enough_rows(weights: Weights, slots: int) -> bool:
    fewest = _FEWEST_ROWS.get(weights.gate_up.format, _FEWEST_GROUP_ROWS)
    return slots >= fewest * weights.num_experts


def forward(
    weights: Weights, x: Tensor, expert_ids: Tensor, routing_weights: Tensor, out: Tensor
) -> None:
    # Rows move 16 bytes at a time.
    is_ragged = weights.hidden_size % 8 or weights.intermediate_size % 8
    if is_ragged or not _has_enough_rows(weights, expert_ids.numel()):
        return _mma.forward(weights, x, expert_ids, routing_weights, out)
    # The tokens are prepared while the sort runs, so they must not reuse the sort's scratch memory.
    tokens = _allocate(weights.gate_up, x, len(x))
    routing = sort(expert_ids, weights.num_experts)
    run = _run_fp8 if weights.down.format == FP8 else _run_packed
    combine_into(out, run(weights, x, tokens, routing), routing_weights, routing)


def _allocate(matrix: Matrix, like: Tensor, rows: int) -> _Rows:
    if matrix.format != FP8 and matrix.format not in _ROTATED:
        return _Rows(like.new_empty(rows, matrix.depth), None)
    # A rotated row has a `RowScale`, of two words.
    scales = matrix.depth // BLOCK if matrix.format == FP8 else 2
    values = like.new_empty(rows, matrix.depth, dtype=torch.uint8)
    return _Rows(values, like.new_empty(rows, scales, dtype=torch.float32))


def _run_fp8(weights: Weights, x: Tensor, tokens: _Rows, routing: Routing) -> Tensor:
    """Returns each sorted row's result."""
    up, down, device, dtype = weights.gate_up, weights.down, x.get_device(), DTYPE_CODES[x.dtype]
    slots, experts, table = routing.slots, routing.num_experts, routing.table.data_ptr()
    LIBRARY.call(
        "hopper_round_fp8", device, x=x.data_ptr(), rounded=tokens.values.data_ptr(),
        scales=address(tokens.scales), dtype=dtype, tokens=len(x), columns=up.columns,
    )  # fmt: skip
    hidden = _allocate(down, x, slots)
    LIBRARY.call(
        "hopper_up_fp8", device, x=tokens.values.data_ptr(), weights=up.data.data_ptr(),
        hidden=hidden.values.data_ptr(), x_scales=address(tokens.scales),
        weight_scales=address(up.scales), bias=address(up.bias),
        hidden_scales=address(hidden.scales), table=table, slots=slots, experts=experts,
        depth=up.depth, width=up.rows, **activation_fields(weights.activation),
    )  # fmt: skip
    result = x.new_empty(slots, down.rows)
    LIBRARY.call(
        "hopper_down_fp8", device, hidden=hidden.values.data_ptr(), weights=down.data.data_ptr(),
        result=result.data_ptr(), hidden_scales=address(hidden.scales),
        weight_scales=address(down.scales), bias=address(down.bias), table=table, dtype=dtype,
        slots=slots, experts=experts, depth=down.depth, width=down.rows,
    )  # fmt: skip
    return result


def _run_packed(weights: Weights, x: Tensor, tokens: _Rows, routing: Routing) -> Tensor:
    """Returns each sorted row's result."""
    up, down, activation = weights.gate_up, weights.down, weights.activation
    _prepare(up, x, tokens, None)
    hidden = _allocate(down, x, routing.slots)
    if down.format in _ROTATED:
        unrotated = x.new_empty(routing.slots, down.depth)
        _multiply(up, tokens, routing, activation, _HIDDEN, unrotated)
        _prepare(down, unrotated, hidden, routing.offsets[-1:])
        del unrotated
    else:
        _multiply(up, tokens, routing, activation, _INTERLEAVED_HIDDEN, hidden.values)
    result = x.new_empty(routing.slots, down.rows)
    _multiply(down, hidden, routing, activation, _PRODUCT, result)
    return result


def _prepare(matrix: Matrix, inputs: Tensor, prepared: _Rows, real_rows: Tensor | None) -> None:
    rows, columns = inputs.shape
    # Few rows need every thread that they can use, and many need few barriers.
    warp_values = 256 if rows <= 2048 else 768
    LIBRARY.call(
        "hopper_prepare", inputs.get_device(), inputs=inputs.data_ptr(),
        prepared=prepared.values.data_ptr(), scales=address(prepared.scales),
        real_rows=address(real_rows), format=WEIGHT_FORMATS[matrix.format].code,
        dtype=DTYPE_CODES[inputs.dtype], rows=rows, columns=columns,
        threads=32 * min(16, -(-matrix.depth // warp_values)),
    )  # fmt: skip


def _multiply(
    matrix: Matrix, inputs: _Rows, routing: Routing, activation: str, kind: int, result: Tensor
) -> None:
    LIBRARY.call(
        "hopper_multiply", result.get_device(), matrix=matrix_bytes(matrix, matrix.format),
        inputs=inputs.values.data_ptr(), input_scales=address(inputs.scales),
        result=result.data_ptr(), table=routing.table.data_ptr(), dtype=DTYPE_CODES[result.dtype],
        kind=kind, slots=routing.slots, experts=routing.num_experts, width=result.shape[1],
        **activation_fields(activation),
    )  # fmt: skip
