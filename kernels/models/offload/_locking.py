"""Page-locks packed experts where they lie, so that a GPU can copy them by itself."""

import ctypes
import os
from collections.abc import Sequence

import torch

from moekit._machine import available_memory, size
from moekit.kernels.cpu_moe import CpuExperts
from moekit.kernels.models.offload import _driver

_PORTABLE = 1
_WIPE_ON_FORK, _KEEP_ON_FORK = 18, 19


class LockedMemory:
    """Keeps all of `layers` locked while it lives, or raises RuntimeError and locks none."""

    def __init__(self, layers: Sequence[CpuExperts], device: torch.device) -> None:
        self._views: list[torch.Tensor] = []
        self._process = os.getpid()
        mapped = sum(layer.nbytes for layer in layers if layer.is_mapped)
        # Locking moves a mapped file into the process's own memory, which the kernel cannot drop.
        if mapped > 0.8 * available_memory():
            raise RuntimeError(
                f"the {size(mapped)} that are mapped from files do not fit in memory"
            )
        if device.type != "cuda":
            return
        with torch.cuda.device(device):
            torch.cuda.current_stream().query()  # This gives the thread the device's context.
            for layer in layers:
                gate_up, down = layer.memory()
                for view in gate_up + down:
                    self._lock(view)

    def _lock(self, view: torch.Tensor) -> None:
        try:
            _driver.call("cuMemHostRegister_v2", view.data_ptr(), view.nbytes, _PORTABLE)
        except RuntimeError as error:
            self._unlock()
            raise RuntimeError(f"CUDA cannot page-lock them ({error})") from None
        self._views.append(view)
        # Or a fork would copy every locked page, for a child that cannot use CUDA anyway.
        self._advise(view, _WIPE_ON_FORK)

    @staticmethod
    def _advise(view: torch.Tensor, advice: int) -> None:
        """The kernel refuses this for a mapped file, which only makes a fork slow."""
        start, length = ctypes.c_void_p(view.data_ptr()), ctypes.c_size_t(view.nbytes)
        ctypes.CDLL(None).madvise(start, length, advice)

    def _unlock(self) -> None:
        while self._views and self._process == os.getpid():
            view = self._views.pop()
            _driver.call("cuMemHostUnregister", view.data_ptr())
            self._advise(view, _KEEP_ON_FORK)

    __del__ = _unlock
