"""Gradient compression for DistributedDataParallel."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from moekit.kernels.collectives import _handshake
from moekit.kernels.collectives._compressed import all_reduce
from moekit.kernels.collectives._link import HOOK_TAG, Link, background
from moekit.kernels.collectives.wire_formats import find_format


class _State:
    """One model's settings and residuals."""

    def __init__(self, link: Link, format: str, error_feedback: bool) -> None:
        self.link, self.format, self.error_feedback = link, format, error_feedback
        self._buckets: dict[int, tuple[list[int], Tensor | None]] = {}
        self._residual_of_parameter: dict[int, Tensor] = {}

    def prepare(self, bucket: dist.GradBucket) -> Callable[[], Tensor]:
        """Returns the call that averages `bucket` in place."""
        layout = [id(parameter) for parameter in bucket.parameters()]
        known_layout, residual = self._buckets.get(bucket.index(), (None, None))
        is_new = layout != known_layout
        if is_new:
            residual = self._move_residuals(bucket) if self.error_feedback else None
            self._buckets[bucket.index()] = layout, residual
        x = bucket.buffer()
        # A layout that the ranks agreed on once needs no second handshake.
        return functools.partial(
            all_reduce, self.link, x, self.format, "mean", x, "auto", is_new, residual
        )

    def _move_residuals(self, bucket: dist.GradBucket) -> Tensor:
        """DDP regroups the parameters after the first step, and each keeps its residual."""
        buffer = bucket.buffer()
        residual = torch.zeros(buffer.numel(), dtype=torch.float32, device=buffer.device)
        for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
            start = int(gradient.storage_offset() - buffer.storage_offset())
            share = residual[start : start + gradient.numel()]
            if (earlier := self._residual_of_parameter.get(id(parameter))) is not None:
                share.copy_(earlier)
            self._residual_of_parameter[id(parameter)] = share
        return residual


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def _average_sparse(link: Link, gradient: Tensor) -> Future[Tensor]:
    """Uncompressed, as DDP does it, since each rank has values for other rows."""
    work = dist.all_reduce(gradient.div_(link.size), group=link.group, async_op=True)
    averaged: Future[Tensor] = work.get_future().then(lambda summed: summed.value()[0])
    return averaged


def _hook(state: _State, bucket: dist.GradBucket) -> Future[Tensor]:
    """Averages off the backward pass's thread or stream, so that the two overlap."""
    if bucket.buffer().is_sparse:
        return _average_sparse(state.link, bucket.buffer())
    device = bucket.buffer().device
    if device.type == "cuda":
        stream = _side_stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        averaged: Future[Tensor] = Future(devices=[device])
        with torch.cuda.stream(stream):
            averaged.set_result(state.prepare(bucket)())
        return averaged

    task = background("hook").submit(state.prepare(bucket))
    finished: Future[None] = Future()
    task.add_done_callback(lambda _: finished.set_result(None))
    # DDP sees an exception that a callback raises, but would take one that was set for a result.
    return finished.then(lambda _: task.result())


def compression_hook(
    format: str = "int8",
    group: dist.ProcessGroup | None = None,
    *,
    error_feedback: bool = True,
    timeout: float | None = None,
) -> tuple[object, Callable[..., Future[Tensor]]]:
    """Returns the state and hook for `model.register_comm_hook(*compression_hook())`.

    Gradients are averaged by `compressed_all_reduce`. With `error_feedback`, what quantising loses
    in one step is added to the next, which takes four bytes a parameter. Every rank of the group
    makes one for each model.
    """
    if not dist.is_initialized():
        find_format(format)
    link = Link(group, timeout, HOOK_TAG)
    # NCCL needs this rank's GPU, which only the first bucket tells. The ranks compare there too.
    with _handshake.shared_refusal(link, None, enabled=link.serves_cpu):
        find_format(format)
    if link.serves_cpu:
        call = f"compression_hook({format}, error_feedback={bool(error_feedback)})"
        _handshake.agree(link, call, None)
    return _State(link, format, error_feedback), _hook
