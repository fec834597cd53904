"""The four fused passes, on the CPU or the GPU.

Packets are uint8 `[rows, packet_bytes(width)]`. All else is contiguous. Row r stands for dense
values `r * width` up to `(r + 1) * width`; the dense tensor may end early, and the rest are zeros.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moekit.kernels._native import collectives as _native
from moekit.kernels.base.cpu import default_pool, find_isa
from moekit.kernels.collectives.wire_formats import CODES, OPS, Format
from moekit.kernels.formats import DTYPE_CODES

# Fewer values than this are done before a sleeping thread has woken.
_VALUES_PER_THREAD = 1 << 17


class Job(NamedTuple):
    """As in codec.h. `dense` is read if there is a `target`, and written otherwise."""

    format: Format
    rows: int
    width: int
    dense: Tensor
    residual: Tensor | None = None
    source: Tensor | None = None
    sources: int = 0
    skip: int = -1
    op: str = "sum"
    factor: float = 1.0
    target: Tensor | None = None

    @property
    def pitch(self) -> int:
        """A job that has both sources and a target writes only one row."""
        packets = self.target if self.source is None else self.source
        assert packets is not None
        return packets.stride(0)


def quantize(
    format: Format,
    x: Tensor,
    packets: Tensor,
    width: int,
    *,
    residual: Tensor | None = None,
    skip: int = -1,
) -> None:
    """Quantises `x + residual` into every row but `skip`, and leaves the error in `residual`."""
    _run(Job(format, packets.shape[0], width, x, residual, skip=skip, target=packets))


def dequantize(
    format: Format, packets: Tensor, out: Tensor, width: int, *, factor: float = 1.0
) -> None:
    _run(Job(format, packets.shape[0], width, out, source=packets, sources=1, factor=factor))


def reduce(
    format: Format,
    packets: Tensor,
    out: Tensor,
    width: int,
    *,
    op: str = "sum",
    factor: float = 1.0,
) -> None:
    """Reduces the rows, in order and in float32."""
    _run(Job(format, 1, width, out, None, packets, packets.shape[0], op=op, factor=factor))


def reduce_and_quantize(
    format: Format,
    x: Tensor,
    packets: Tensor,
    target: Tensor,
    width: int,
    *,
    skip: int,
    residual: Tensor | None = None,
) -> None:
    """Like `quantize` into the one packet `target`, after adding every row but `skip`."""
    _run(Job(format, 1, width, x, residual, packets, packets.shape[0], skip, target=target))


def new_result(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Faulting in a large tensor by small pages takes longer than reducing it does."""
    result = torch.empty(count, dtype=dtype, device=device)
    if result.is_cpu:
        _native.use_huge_pages(result.data_ptr(), result.nbytes)
    return result


def cpu_kernel() -> str:
    """Names the CPU kernel in use: the best, or the one that MOEKIT_ISA asks for."""
    return str(_native.kernel_name(find_isa()))


def _run(job: Job) -> None:
    if job.dense.is_cpu:
        _run_on_cpu(job)
    else:
        # Imported here, because a machine with no GPU may have no Triton.
        from moekit.kernels.collectives import _triton_codec

        _triton_codec.run(job)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _run_on_cpu(job: Job) -> None:
    writes_dense = job.target is None
    # torch's setting, because torchrun lowers it when ranks share a machine.
    values = job.rows * job.width * max(job.sources, 1)
    threads = min(torch.get_num_threads(), values // _VALUES_PER_THREAD)
    _native.transcode(
        find_isa(),
        default_pool().native if threads > 1 else None,
        threads,
        CODES.index(job.format.code),
        job.format.mx,
        job.rows,
        job.width,
        job.dense.numel(),
        job.pitch,
        0 if writes_dense else job.dense.data_ptr(),
        _address(job.residual),
        _address(job.source),
        job.sources,
        job.skip,
        OPS.index(job.op),
        job.factor,
        job.dense.data_ptr() if writes_dense else 0,
        DTYPE_CODES[job.dense.dtype],
        _address(job.target),
    )
