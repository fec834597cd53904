"""Runs a CPU layer from a CUDA stream, so that Python never waits for either side.

    current stream  --+-- the GPU's experts ---------------------------------+-- add
    side stream       +-- copy to pinned -- host function -- copy from pinned +

Every step is a stream operation on fixed host addresses, so a CUDA graph can replay it.
"""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from moekit.kernels.cpu_moe import CpuExperts

_CHUNK_TOKENS = 4096
# A host call is bound to one token count, and is kept because a graph may hold its address. Counts
# above this are rounded up to a multiple of it, which bounds their number.
_ROUNDING = 64


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuLaunchHostFunc.argtypes = [ctypes.c_void_p] * 3
    return driver


class _Staging:
    """Pinned buffers that layers share. Only `stream` touches them, so their uses are in order."""

    def __init__(self, device: torch.device, dtype: torch.dtype, hidden: int, top_k: int) -> None:
        def pinned(width: int, dtype: torch.dtype) -> torch.Tensor:
            return torch.zeros(_CHUNK_TOKENS, width, dtype=dtype, device="cpu", pin_memory=True)

        with torch.inference_mode(False):
            self.x, self.out = pinned(hidden, dtype), pinned(hidden, dtype)
            self.ids, self.weights = pinned(top_k, torch.int32), pinned(top_k, torch.float32)
        self.stream = torch.cuda.Stream(device)
        self.lock = threading.Lock()


_stagings: "weakref.WeakValueDictionary[Any, _Staging]" = weakref.WeakValueDictionary()
_retired: list[Any] = []


def _retire(bound: dict[Any, Any]) -> None:
    """Frees a queue's host calls once no stream can still reach them."""
    _retired.extend(bound.items())
    # Waiting would break a capture. A later queue's end frees these.
    if _retired and not torch.cuda.is_current_stream_capturing():
        for device in {key[0] for key, _ in _retired}:
            torch.cuda.synchronize(device)
        _retired.clear()


class HostQueue:
    def __init__(self, layer: CpuExperts) -> None:
        self._layer = layer
        self._bound: dict[Any, tuple[_Staging, Any]] = {}
        weakref.finalize(self, _retire, self._bound)

    @contextlib.contextmanager
    def running(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> Iterator[torch.Tensor]:
        """Yields the layer's output, which the current stream may use after the block.

        `x` is [T,H], and `ids` int32. Work queued inside the block overlaps the CPU's.
        """
        x, weights = x.contiguous(), weights.float().contiguous()
        if len(x) > _ROUNDING:
            ids = torch.nn.functional.pad(ids, (0, 0, 0, -len(x) % _ROUNDING), value=-1)
        out, current = torch.empty_like(x), torch.cuda.current_stream(x.device)
        side = current
        for start in range(0, len(x), _CHUNK_TOKENS):
            chunk = [tensor[start : start + _CHUNK_TOKENS] for tensor in (x, ids, weights, out)]
            side = self._queue(current, *chunk)
        try:
            yield out
        finally:
            # This also keeps the allocator from reusing the inputs while they are being copied.
            current.wait_stream(side)

    def _queue(
        self,
        current: torch.cuda.Stream,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor,
    ) -> torch.cuda.Stream:
        staging, call = self._bind(x, ids)
        call.check()  # An earlier run that failed has left NaN; this says why.
        with staging.lock, torch.cuda.stream(staging.stream):
            staging.stream.wait_stream(current)
            staging.x[: len(x)].copy_(x, non_blocking=True)
            staging.ids[: len(ids)].copy_(ids, non_blocking=True)
            staging.weights[: len(x)].copy_(weights, non_blocking=True)
            status = _driver().cuLaunchHostFunc(
                staging.stream.cuda_stream, call.function, call.argument
            )
            if status != 0:
                raise RuntimeError(f"cuLaunchHostFunc failed with CUDA error {status}")
            out.copy_(staging.out[: len(x)], non_blocking=True)
        return staging.stream

    def _bind(self, x: torch.Tensor, ids: torch.Tensor) -> tuple[_Staging, Any]:
        kind, tokens = (x.device, x.dtype, x.shape[1], ids.shape[1]), len(ids)
        if (bound := self._bound.get((*kind, tokens))) is None:
            if (staging := _stagings.get(kind)) is None:
                if torch.cuda.is_current_stream_capturing():
                    raise RuntimeError("run the model once before capturing it in a CUDA graph")
                staging = _stagings.setdefault(kind, _Staging(*kind))
            buffers = staging.x, staging.ids, staging.weights, staging.out
            call = self._layer.host_call(*(buffer[:tokens] for buffer in buffers))
            bound = self._bound.setdefault((*kind, tokens), (staging, call))
        return bound
