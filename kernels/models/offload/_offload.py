"""All the CPU's experts of a model whose tokens are on a GPU."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from moekit.kernels.models.offload import _rates, _split
from moekit.kernels.models.offload._hand_over import HandOver, Meanwhile
from moekit.kernels.models.offload._lifetime import is_capturing, keep_for_streams, wait_for_stream
from moekit.kernels.models.offload._locking import LockedMemory
from moekit.kernels.models.offload._streaming import CpuLayer, Streamer

# The CPU runs a smaller layer in less time than Python needs to queue its copies.
_MIN_STREAMED_BYTES = 16 << 20


def check_share(share: Any) -> None:
    if share != "auto" and not (type(share) in (int, float) and 0 <= share <= 1):
        raise ValueError(f"stream_experts must be 'auto' or a share from 0 to 1, got {share!r}")


class _Route:
    """What one device needs to reach the layers."""

    def __init__(self, layers: Sequence[CpuLayer], like: torch.Tensor) -> None:
        self.device = like.device
        self.hand_over = HandOver([layer.experts for layer in layers], like)
        # Ids -1 and E index the last entry.
        self.slots = [like.new_tensor([*layer.slots, -1], dtype=torch.int32) for layer in layers]
        self.last_call = torch.get_device_module(self.device).Event()
        self.streamer: Streamer | None = None
        self.rates: _split.Rates | None = None


class Offload:
    """Runs `layers`, in the model's order. `share` is `stream_experts` of `load_model`."""

    def __init__(self, layers: Sequence[CpuLayer], share: float | str = "auto") -> None:
        self._layers, self.share = layers, share
        self._used = [layer.used for layer in layers]
        self._route: _Route | None = None
        self._lock = threading.RLock()
        # Failures are numbered, so that each thread that may have met one raises it.
        self._failure_lock, self._thread = threading.Lock(), threading.local()
        self._failure: tuple[type[Exception], str] = RuntimeError, ""
        self._failures = 0

    def prepare(self, like: torch.Tensor) -> _Route:
        """Compiles, allocates, locks and measures for tokens of that device and type."""
        device = like.device
        with self._lock:
            if self._route is None or self._route.device != device:
                if is_capturing(device):
                    raise RuntimeError("run the model once before capturing it in a CUDA graph")
                self._route = None  # Its memory must be unlocked before it can be locked again.
                with _selected(device), torch.inference_mode(False):
                    route = _Route(self._layers, like)
                    self._start_streaming(route, like)
                    route.last_call.record()
                self._route = route
            return self._route

    def leave_all_but(self, device: torch.device) -> None:
        """Frees what it holds for a device that the model has left."""
        with self._lock:
            if self._route and self._route.device != device:
                self._route = None

    def _start_streaming(self, route: _Route, like: torch.Tensor) -> None:
        nbytes = max(len(layer.used) * layer.expert_bytes for layer in self._layers)
        if self.share == 0 or (self.share == "auto" and nbytes < _MIN_STREAMED_BYTES):
            return
        try:
            streamer = Streamer(self._layers, route.device)
            streamer.warm_up(like)
            locked = LockedMemory([layer.experts for layer in self._layers], route.device)
        except Exception as error:  # The model works without this, whatever stands in its way.
            reason = "it has no room" if isinstance(error, torch.OutOfMemoryError) else error
            warnings.warn(
                f"the CPU's experts will not be streamed to the GPU, so long prompts are slower: "
                f"{reason}. stream_experts=0 asks for this",
                RuntimeWarning,
                stacklevel=2,
            )
            return
        keep_for_streams(route, route.device, (streamer, locked))
        route.streamer = streamer
        if self.share == "auto":
            route.rates = _rates.measure(self._layers, route.hand_over, streamer, like)

    def run(
        self,
        layer: int,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        meanwhile: Meanwhile = lambda: None,
    ) -> torch.Tensor:
        """The sum of the layer's experts, plus the [T,H] that `meanwhile` queues beside them."""
        inputs = x.contiguous(), ids.contiguous(), weights.contiguous()
        with self._lock, _selected(x.device):
            route = self.prepare(x)
            if is_capturing(x.device):
                return route.hand_over.run(layer, *inputs, route.slots[layer], 0, meanwhile)
            if layer == 0:
                self._thread.seen = self._failures
            self.check()
            route.last_call.wait()  # It may have been on another stream.
            try:
                y = self._run_eagerly(route, layer, inputs, meanwhile)
            finally:
                route.last_call.record()
        if layer == len(self._layers) - 1:
            wait_for_stream(x.device)
            self.check()
        return y

    def _run_eagerly(
        self, route: _Route, layer: int, inputs: tuple[Any, Any, Any], meanwhile: Meanwhile
    ) -> torch.Tensor:
        counts = functools.partial(self._streamed, route, inputs[0].nbytes, inputs[1].numel())
        streamed, used = counts(layer), self._used[layer]
        if streamed == 0:
            return route.hand_over.run(layer, *inputs, route.slots[layer], 0, meanwhile)

        def on_gpu() -> torch.Tensor:
            assert route.streamer is not None
            resident, y = meanwhile(), route.streamer.run(layer, counts, *inputs)
            return y if resident is None else y.add_(resident)

        if streamed == len(used):
            return on_gpu()
        return route.hand_over.run(layer, *inputs, route.slots[layer], used[streamed], on_gpu)

    def _streamed(self, route: _Route, token_bytes: int, choices: int, layer: int) -> int:
        """How many of the layer's experts the GPU runs."""
        experts, each = len(self._used[layer]), choices / len(self._layers[layer].slots)
        if route.streamer is None or each < _split.MIN_TOKENS_AN_EXPERT:
            return 0
        if route.rates is None:
            return round(float(self.share) * experts)
        nbytes = experts * self._layers[layer].expert_bytes
        return round(_split.streamed_share(route.rates, nbytes, token_bytes, each) * experts)

    def check(self) -> None:
        """Raises if a finished call failed: once in each thread that was using the model."""
        with self._failure_lock:
            seen = getattr(self._thread, "seen", self._failures)
            try:
                if route := self._route:
                    route.hand_over.check()
            except Exception as error:
                self._failure, self._failures = (type(error), str(error)), self._failures + 1
            self._thread.seen = self._failures
            if seen < self._failures:
                raise self._failure[0](f"the CPU's experts failed: {self._failure[1]}")


def _selected(device: torch.device) -> Any:
    """Events and streams belong to the current device. The CPU serves only Triton's interpreter."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
