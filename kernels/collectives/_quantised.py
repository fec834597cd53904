"""The all-reduce that takes values which are quantised already."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from moekit.kernels.base.torch import modes, ops
from moekit.kernels.base.torch.checks import check_choice
from moekit.kernels.collectives import _handshake, codec, planning
from moekit.kernels.collectives._handshake import Channel
from moekit.kernels.collectives._link import Link, find_group, group_name
from moekit.kernels.collectives.wire_formats import (
    BLOCK,
    CODES,
    DENSE_TYPES,
    OPS,
    SCALE_BYTES,
    Format,
    round_up,
)

_NO_GRADIENT = "quant_all_reduce has no gradient; detach its inputs"


def quant_all_reduce(
    x_quantised: Tensor,
    scales: Tensor,
    op: str = "sum",
    out_dtype: torch.dtype = torch.bfloat16,
    group: dist.ProcessGroup | None = None,
    *,
    algorithm: str = "auto",
    timeout: float | None = None,
    check: bool = True,
) -> Tensor:
    """Reduces `x_quantised * scales` over the ranks, in rank order and float32, and rounds once.

    Args:
        x_quantised: `[..., H]` in int8, float8_e4m3fn or float8_e5m2.
        scales: float32 `[..., H/128]`; or, for fp8 values, MX exponents in float8_e8m0fnu or
            uint8, `[..., H/32]` or `[..., H/64, 2]`.
        op: "sum", "max" or "min".
        out_dtype: bfloat16, float16 or float32.
        algorithm: "gather", "slices", or "auto" to choose by size and rank count. The bits of the
            result do not depend on it.
        timeout: seconds to wait for a peer. None leaves it to the group's own time-out.
        check: first make sure that all ranks pass the same shapes, dtypes and options. Over gloo,
            CPU tensors are always checked.
    """
    if modes.is_intercepted():
        y: Tensor = torch.ops.moekit.quant_all_reduce(
            x_quantised, scales, op, out_dtype, group_name(group), algorithm, timeout, check
        )
        return y
    y = _all_reduce(Link(group, timeout), x_quantised, scales, op, out_dtype, algorithm, check)
    return ops.forbid_gradient(_NO_GRADIENT, y, x_quantised, scales)


def _all_reduce(
    link: Link,
    x: Tensor,
    scales: Tensor,
    op: str,
    out_dtype: torch.dtype,
    algorithm: str,
    check: bool,
) -> Tensor:
    check = check or link.is_direct(x)  # There the header travels with the data, at no cost.
    with _handshake.shared_refusal(link, x, enabled=check):
        format = _format_of(link, x, scales)
        check_choice("op", op, OPS)
        check_choice("out_dtype", out_dtype, DENSE_TYPES)
        check_choice("algorithm", algorithm, planning.ALGORITHMS)
        if x.is_cpu:
            codec.cpu_kernel()
    options = f"groups of {format.group}, {op}, {out_dtype}, {algorithm}"
    call = f"quant_all_reduce({_handshake.describe(x)}, {options})"
    count = x.numel()
    plan = planning.plan(count, link.size, x.device.type, algorithm, out_dtype.itemsize)
    codes, scale_bytes = _bytes(x), _bytes(scales)
    # Padded to whole chunks, so that slices are gathered straight into the result.
    padded = count if plan.algorithm == "gather" else round_up(count, plan.step)
    out = codec.new_result(padded, out_dtype, x.device)
    channel = Channel(link, call if check else None, x, plan)
    steps = _gather if plan.algorithm == "gather" else _slices
    per_byte = BLOCK // SCALE_BYTES
    planning.overlap(
        steps(
            channel,
            format,
            plan.width,
            codes[chunk],
            scale_bytes[chunk.start // per_byte : chunk.stop // per_byte],
            out[chunk],
            op,
        )
        for chunk in plan.chunks()
    )
    return ops.reshape_result(out[:count], x.shape)


def _format_of(link: Link, x: Tensor, scales: Tensor) -> Format:
    link.check_tensor("x_quantised", x)
    link.check_tensor("scales", scales)
    if x.dtype not in CODES:
        raise TypeError(
            f"x_quantised must be int8, float8_e4m3fn or float8_e5m2, got {x.dtype};"
            " compressed_all_reduce takes floats"
        )
    if scales.dtype not in (torch.float32, torch.float8_e8m0fnu, torch.uint8):
        raise TypeError(f"scales must be float32, float8_e8m0fnu or uint8, got {scales.dtype}")
    format = Format(x.dtype, mx=scales.dtype != torch.float32)
    if format.mx and x.dtype == torch.int8:
        raise TypeError(f"int8 values need float32 scales, got {scales.dtype}")
    if scales.device != x.device:
        raise ValueError(f"x_quantised is on {x.device}, but scales is on {scales.device}")
    if x.dim() == 0 or x.shape[-1] % format.group:
        raise ValueError(
            f"the last axis of x_quantised must be a multiple of {format.group},"
            f" got shape {list(x.shape)}"
        )
    *leading, hidden = x.shape
    shapes = [[*leading, hidden // format.group]]
    if format.mx and hidden % 64 == 0:
        shapes.append([*leading, hidden // 64, 2])
    if list(scales.shape) not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"scales must have shape {wanted}, got {list(scales.shape)}")
    return format


def _bytes(tensor: Tensor) -> Tensor:
    # Unlike a view as uint8, this takes a last axis of one element with any stride.
    flat = tensor.detach().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def _pack(codes: Tensor, scales: Tensor, packets: Tensor, width: int) -> None:
    _fill(packets[:, :width], codes)
    _fill(packets[:, width : width + width // BLOCK * SCALE_BYTES], scales)


def _fill(rows: Tensor, values: Tensor) -> None:
    """Copies `values` row by row, and zeros after their end."""
    whole, rest = divmod(values.numel(), rows.shape[1])
    if whole < rows.shape[0]:
        rows[whole:].zero_()
        rows[whole, :rest] = values[values.numel() - rest :]
        rows, values = rows[:whole], values[: values.numel() - rest]
    rows.copy_(values.view(rows.shape))


def _gather(
    channel: Channel,
    format: Format,
    width: int,
    codes: Tensor,
    scales: Tensor,
    out: Tensor,
    op: str,
) -> Iterator[None]:
    packets = channel.packets()
    _pack(codes, scales, packets[channel.rank : channel.rank + 1], width)
    wait = channel.all_gather(packets)
    yield
    wait()
    codec.reduce(format, packets, out, width, op=op)


def _slices(
    channel: Channel,
    format: Format,
    width: int,
    codes: Tensor,
    scales: Tensor,
    out: Tensor,
    op: str,
) -> Iterator[None]:
    """The reduced slices travel in the output's type: quantising them would round twice."""
    received, packets = channel.packets(), channel.packets()
    _pack(codes, scales, packets, width)
    wait = channel.all_to_all(packets, received, own=True)
    yield
    wait()
    rows = out.view(channel.size, width)
    codec.reduce(format, received, rows[channel.rank], width, op=op)
    wait = channel.all_gather(rows)
    yield
    wait()


def _run_op(
    x: Tensor,
    scales: Tensor,
    op: str,
    out_dtype: torch.dtype,
    group: str,
    algorithm: str,
    timeout: float | None,
    check: bool,
) -> Tensor:
    link = Link(find_group(group), timeout)
    return _all_reduce(link, x, scales, op, out_dtype, algorithm, check)


ops.define_function(
    "quant_all_reduce(Tensor x, Tensor scales, str op, ScalarType out_dtype, str group,"
    " str algorithm, float? timeout, bool check) -> Tensor",
    _run_op,
    lambda x, scales, op, out_dtype, *_: x.new_empty(x.shape, dtype=out_dtype),
    _NO_GRADIENT,
    ordered=True,
)
