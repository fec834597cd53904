"""What timing needs from a device, through torch's device-generic interface."""

import time
from collections.abc import Callable
from typing import Any

import torch

from moekit._cli import UsageError
from moekit.bench.harness import machine

_ASSUMED_CACHE_BYTES = 256 * 2**20
_GRAPH_WARM_UP_CALLS = 3


class Device:
    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self.is_cpu = self.device.type == "cpu"
        self._module = torch.get_device_module(self.device)
        if not self._module.is_available():
            raise UsageError(f"this machine has no {self.device.type} device")
        self._eviction_buffer: torch.Tensor | None = None

    def describe(self) -> dict[str, Any]:
        name = None if self.is_cpu else self._module.get_device_name(self.device)
        return {"device": self.device.type, "device_name": name, "torch_version": torch.__version__}

    def cache_bytes(self) -> int:
        if self.is_cpu:
            return machine.cpu_cache_bytes()
        properties = self._module.get_device_properties(self.device)
        return int(getattr(properties, "L2_cache_size", _ASSUMED_CACHE_BYTES))

    def synchronize(self) -> None:
        if not self.is_cpu:
            self._module.synchronize(self.device)

    def evict_cache(self) -> None:
        if self._eviction_buffer is None:
            self._eviction_buffer = torch.ones(self.cache_bytes(), device=self.device)
        # Reading leaves clean lines. Writing would charge their write-back to the timed call.
        self._eviction_buffer.sum()

    def wall_seconds(self, call: Callable[[], object]) -> float:
        """Times a call from an idle device to an idle device, so work on any stream counts."""
        self.synchronize()
        start = time.perf_counter()
        call()
        self.synchronize()
        return time.perf_counter() - start

    def event_seconds(self, call: Callable[[], object]) -> float:
        """Times a call on the current stream. Work queued before it hides the launch latency."""
        stream = self._module.current_stream(self.device)
        start, end = (self._module.Event(enable_timing=True) for _ in range(2))
        start.record(stream)
        call()
        end.record(stream)
        self.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def capture(self, call: Callable[[], object]) -> Callable[[], object]:
        """Records a call in a CUDA graph and returns its replay."""
        if self.device.type != "cuda":
            raise UsageError(f"CUDA graphs need a cuda device, not {self.device.type}")
        with torch.cuda.device(self.device):
            stream = self._module.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(_GRAPH_WARM_UP_CALLS):
                    call()
            self.synchronize()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream):
                call()
        return graph.replay
