"""The all-reduce that takes floats and sends them quantised."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from moekit.kernels.base.torch import modes, ops
from moekit.kernels.base.torch.checks import check_choice
from moekit.kernels.collectives import _handshake, codec, planning
from moekit.kernels.collectives._handshake import Channel
from moekit.kernels.collectives._link import Link, find_group, group_name
from moekit.kernels.collectives.wire_formats import DENSE_TYPES, FORMATS, Format

_NO_GRADIENT = "compressed_all_reduce has no gradient; detach its input"


def compressed_all_reduce(
    x: Tensor,
    format: str = "int8",
    group: dist.ProcessGroup | None = None,
    *,
    op: str = "sum",
    out: Tensor | None = None,
    algorithm: str = "auto",
    timeout: float | None = None,
    check: bool = True,
) -> Tensor:
    """Sums a float tensor over the ranks, sending 8.25 bits a value. All get the same bits.

    Args:
        x: any shape, on the CPU or a CUDA device. A backward pass through the result raises.
        format: "int8", "fp8" or "fp8_e5m2" in groups of 128; "mxfp8" or "mxfp8_e5m2".
        op: "sum" or "mean".
        out: receives the result. It may be `x`.
        algorithm: "gather", "slices", or "auto" to choose by size and rank count.
        timeout: seconds to wait for a peer. None leaves it to the group's own time-out.
        check: first make sure that all ranks pass the same shape, dtype and options. Over gloo,
            CPU tensors are always checked.
    """
    if modes.is_intercepted():
        name = group_name(group)
        y: Tensor = torch.ops.moekit.compressed_all_reduce(
            x, format, name, op, algorithm, timeout, check, out
        )
        if out is None:
            return y
        if _is_parameter(out):
            out.detach().copy_(y.detach())
            return out
        return out.copy_(y)
    y = all_reduce(Link(group, timeout), x, format, op, out, algorithm, check)
    return y if _is_parameter(y) else ops.forbid_gradient(_NO_GRADIENT, y, x, y)


def _is_parameter(out: Tensor) -> bool:
    """A leaf that requires a gradient, or a view of one, is given new values and stays a leaf."""
    base = out if out._base is None else out._base
    return base.requires_grad and base.is_leaf


def all_reduce(
    link: Link,
    x: Tensor,
    format: str,
    op: str,
    out: Tensor | None,
    algorithm: str,
    check: bool,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual`, flat and float32, is added to `x` and then holds what this rank's sends lost."""
    check = check or link.is_direct(x)  # There the header travels with the data, at no cost.
    with _handshake.shared_refusal(link, x, enabled=check):
        _check_arguments(link, x, format, op, out, algorithm)
    call = f"compressed_all_reduce({_handshake.describe(x)}, {format}, {op}, {algorithm})"
    call += "" if residual is None else " with error feedback"
    dtype = x.dtype if x.dtype in DENSE_TYPES else torch.float32
    source = x.detach().to(dtype).resolve_neg().contiguous().view(-1)
    direct = out is not None and _can_write(out, source)
    if out is not None and direct:
        result = out.detach().view(-1)
    else:
        result = codec.new_result(source.numel(), dtype, x.device)
    plan = planning.plan(
        source.numel(), link.size, x.device.type, algorithm, planning.PACKED_BYTES_PER_VALUE
    )
    channel = Channel(link, call if check else None, x, plan)
    steps = _gather if plan.algorithm == "gather" else _slices
    factor = 1 / link.size if op == "mean" else 1.0
    planning.overlap(
        steps(
            channel,
            FORMATS[format],
            plan.width,
            source[chunk],
            None if residual is None else residual[chunk],
            result[chunk],
            factor,
        )
        for chunk in plan.chunks()
    )
    if out is None:
        return ops.reshape_result(result, x.shape).to(x.dtype)
    if direct:
        torch.autograd.graph.increment_version(out)
    else:
        out.detach().copy_(result.view(x.shape))
    return out


def _check_arguments(
    link: Link, x: Tensor, format: str, op: str, out: Tensor | None, algorithm: str
) -> None:
    link.check_tensor("x", x)
    if not x.is_floating_point():
        raise TypeError(f"x must be a float tensor, got {x.dtype}")
    check_choice("format", format, FORMATS)
    check_choice("op", op, ("sum", "mean"))
    check_choice("algorithm", algorithm, planning.ALGORITHMS)
    if x.is_cpu:
        codec.cpu_kernel()  # Refuses a bad MOEKIT_ISA while the other ranks can still be told.
    if out is not None:
        link.check_tensor("out", out)
        if (out.shape, out.dtype, out.device) != (x.shape, x.dtype, x.device):
            raise ValueError(
                f"out must be like x, {_handshake.describe(x)}; got {_handshake.describe(out)}"
            )


def _can_write(out: Tensor, source: Tensor) -> bool:
    """A chunk is written while later ones are unread, so the two must coincide or be apart."""
    distance = abs(out.data_ptr() - source.data_ptr())
    plain = out.dtype == source.dtype and out.is_contiguous() and not out.is_neg()
    return plain and not 0 < distance < source.nbytes


def _gather(
    channel: Channel,
    format: Format,
    width: int,
    x: Tensor,
    residual: Tensor | None,
    out: Tensor,
    factor: float,
) -> Iterator[None]:
    """Every rank sends all its values to every other, and sums them itself."""
    packets = channel.packets()
    codec.quantize(format, x, packets[channel.rank : channel.rank + 1], width, residual=residual)
    wait = channel.all_gather(packets)
    yield
    wait()
    codec.reduce(format, packets, out, width, factor=factor)


def _slices(
    channel: Channel,
    format: Format,
    width: int,
    x: Tensor,
    residual: Tensor | None,
    out: Tensor,
    factor: float,
) -> Iterator[None]:
    """Rank r sums slice r, its own share unquantised, and sends everyone the quantised sum."""
    received, packets = channel.packets(), channel.packets()
    codec.quantize(format, x, packets, width, residual=residual, skip=channel.rank)
    wait = channel.all_to_all(packets, received, own=False)
    yield
    wait()
    own = slice(channel.rank * width, (channel.rank + 1) * width)
    codec.reduce_and_quantize(
        format,
        x[own],
        received,
        packets[channel.rank],
        width,
        skip=channel.rank,
        residual=None if residual is None else residual[own],
    )
    wait = channel.all_gather(packets)
    yield
    wait()
    codec.dequantize(format, packets, out, width, factor=factor)


def _run_op(
    x: Tensor,
    format: str,
    group: str,
    op: str,
    algorithm: str,
    timeout: float | None,
    check: bool,
    like: Tensor | None,
) -> Tensor:
    """`like` is the caller's `out`. It is not written here, but a bad one is refused."""
    out = None if like is None else like.new_empty(like.shape)
    return all_reduce(Link(find_group(group), timeout), x, format, op, out, algorithm, check)


ops.define_function(
    "compressed_all_reduce(Tensor x, str format, str group, str op, str algorithm, float? timeout,"
    " bool check, Tensor? like) -> Tensor",
    _run_op,
    lambda x, *rest: x.new_empty((x if rest[-1] is None else rest[-1]).shape),
    _NO_GRADIENT,
    ordered=True,
)
