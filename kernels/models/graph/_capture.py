"""Records a function's kernels in a CUDA graph."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Result = TypeVar("Result")
# Hold this to capture or to replay, since all graphs share the streams below.
LOCK = threading.RLock()
_aten = torch.ops.aten
_INDEXING = _aten.index, _aten.index_put, _aten.index_put_


class WaitError(RuntimeError):
    """The host asked for a value that the device computes, which a graph cannot repeat."""


class SyncGuard(TorchDispatchMode):
    """Stops an op that would wait for the device. CUDA's own refusal would spoil the capture."""

    def __init__(self, device: torch.device, is_capturing: bool) -> None:
        super().__init__()
        self._device, self.is_capturing = device, is_capturing

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A rehearsal may wait, since transformers leaves out some checks only while capturing.
        if self.is_capturing and self._waits(op, args, kwargs or {}):
            raise WaitError("it reads a value back from the GPU")
        return op(*args, **(kwargs or {}))

    def _waits(self, op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if not any(isinstance(arg, Tensor) and arg.device == self._device for arg in args):
            return False
        if op.overloadpacket in _INDEXING:
            is_masked = any(index is not None and index.dtype is torch.bool for index in args[1])
            is_fill = len(args) > 2 and len(args[1]) == 1 and args[2].is_cpu and not args[2].dim()
            return is_masked and not is_fill
        if op is _aten._to_copy.default:
            return (kwargs.get("device") or self._device).type != self._device.type
        has_unknown_size = torch.Tag.dynamic_output_shape in op.tags and "output_size" not in kwargs
        return has_unknown_size or torch.Tag.data_dependent_output in op.tags


Step = Callable[[SyncGuard], Result]


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, because cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


@functools.cache
def _replay_stream(device: torch.device) -> torch.Stream:
    """One for all replays, because a model's graphs must not run at once."""
    return torch.Stream(device)


class Pool:
    """Memory that several graphs share."""

    def __init__(self) -> None:
        self.handle: Any = None
        self._last_user: torch.cuda.Stream | None = None

    def take(self, device: torch.device) -> None:
        """Puts this use after the last one, which may have been on another stream."""
        if device.type == "cuda":
            current = torch.cuda.current_stream(device)
            if self._last_user is not None and self._last_user != current:
                current.wait_stream(self._last_user)
            self._last_user = current


def capture(
    step: Step[Result], device: torch.device, pool: Pool | None = None
) -> tuple[Callable[[], None], Result]:
    """Returns a function that starts a replay, and the tensors that it has filled after `join`.

    A rehearsal loads the step's kernels. The step puts the guard around code that may wait.
    """
    side, current = _capture_stream(device), torch.cuda.current_stream(device)
    pool = pool or Pool()
    pool.handle = pool.handle or torch.cuda.graph_pool_handle()
    side.wait_stream(current)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            step(SyncGuard(device, is_capturing=False))
            # Nothing can be freed during a capture, and only this frees the memory of old graphs.
            torch.cuda.empty_cache()
            with _recording(device, pool.handle) as graph:
                result = step(SyncGuard(device, is_capturing=True))
    finally:
        current.wait_stream(side)
    return functools.partial(_replay, graph, device), result


def _replay(graph: torch.cuda.CUDAGraph, device: torch.device) -> None:
    # The generic streams take a fraction of the Python that those of `torch.cuda` take.
    stream = _replay_stream(device)
    stream.wait_stream(torch.accelerator.current_stream(device.index))
    with stream:
        graph.replay()


def join(device: torch.device) -> None:
    """Puts the current stream's next work after every replay that has been started."""
    if device.type == "cuda":
        torch.accelerator.current_stream(device.index).wait_stream(_replay_stream(device))


# The allocators refer to a graph whose capture did not end properly.
_unfinished: list[torch.cuda.CUDAGraph] = []


@contextlib.contextmanager
def _recording(device: torch.device, pool: Any) -> Iterator[torch.cuda.CUDAGraph]:
    graph = torch.cuda.CUDAGraph()
    # A capture locks the random state, and another thread may be sampling. It gets a copy to lock.
    generator = torch.cuda.default_generators[device.index]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        graph.capture_begin(pool, capture_error_mode="thread_local")
    finally:
        generator.graphsafe_set_state(state)
    # A collection could destroy another graph, which is an error during a capture.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield graph
    except BaseException:
        try:
            graph.capture_end()
        except RuntimeError:
            _unfinished.append(graph)
            with contextlib.suppress(RuntimeError):  # Newer versions of torch have done it.
                torch._C._cuda_endAllocateToPool(device.index, pool)
        raise
    else:
        graph.capture_end()
    finally:
        if was_collecting:
            gc.enable()
