"""Controls the allocators: guards them, returns their free memory, or fills it with poison."""

import contextlib
import ctypes
import gc
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from moekit._machine import require_memory, trim_heap

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_PERTURB = -1, -3, -6
# glibc fills each new block with the complement of the low byte; 0 would switch that off.
_FILL_WITH_ONES = 0x100
_MIB = 1 << 20
_SMALLEST_BLOCK = 512
_SMALL_BLOCKS = 16
_SPARE_BYTES = 64 * _MIB
_GUARDED_BYTES = 64 * _MIB
_FACTORIES = (
    torch.empty,
    torch.zeros,
    torch.ones,
    torch.full,
    torch.rand,
    torch.randn,
    torch.randint,
)


def _mallopt(parameter: int, value: int) -> None:
    if function := getattr(ctypes.CDLL(None), "mallopt", None):
        function(parameter, value)


def steady_allocator() -> None:
    """Left alone, glibc moves these limits with a process's history, and page faults with them."""
    _mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
    _mallopt(_M_TRIM_THRESHOLD, 1024 * _MIB)


def trim(device: torch.device) -> None:
    """Gives back what the allocators have cached, so that the other process can use it."""
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
    else:
        trim_heap()


class SizeGuard(TorchFunctionMode):
    """Refuses a new tensor that cannot fit, before torch starts to fill it."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            shapes = (value for value in args if isinstance(value, tuple | list))
            shape = [int(length) for length in kwargs.get("size", next(shapes, args))]
            default = torch.int64 if func is torch.randint else torch.get_default_dtype()
            nbytes = math.prod(shape) * (kwargs.get("dtype") or default).itemsize
            if nbytes >= _GUARDED_BYTES:
                device = torch.empty(0, device=kwargs.get("device")).device
                if device.type != "meta":
                    require_memory(nbytes, f"a tensor of {shape}", device)
        return func(*args, **kwargs)


class Poison:
    """Fills free memory with 0xFF, which reads as NaN in a float and as -1 in an integer."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._last_peak = device, 0

    @contextlib.contextmanager
    def applied(self, nbytes: int) -> Iterator[None]:
        """What the body allocates holds poison.

        On the host that is all of it. On a device it is `nbytes`, or what the body took last time
        if that is more.
        """
        module: Any = None if self._device.type == "cpu" else torch.get_device_module(self._device)
        if module:
            _poison_cache(self._device, max(nbytes, self._last_peak))
            module.reset_peak_memory_stats(self._device)
            before = module.memory_allocated(self._device)
        _mallopt(_M_PERTURB, _FILL_WITH_ONES)
        try:
            yield
        finally:
            _mallopt(_M_PERTURB, 0)
        if module:
            self._last_peak = module.max_memory_allocated(self._device) - before


def _poison_cache(device: torch.device, nbytes: int) -> None:
    module: Any = torch.get_device_module(device)

    def block(size: int) -> torch.Tensor:
        return torch.full((size,), 0xFF, dtype=torch.uint8, device=device)

    module.empty_cache()
    held = []
    with contextlib.suppress(torch.OutOfMemoryError):
        # Something small that the model keeps, such as cuBLAS's workspace, can pin the last call's
        # block. The spare bytes let that block serve again, or the memory in use would double.
        reserved = module.memory_reserved(device)
        room = module.mem_get_info(device)[0] // 2
        if nbytes <= reserved - module.memory_allocated(device):
            held.append(block(nbytes))
        if not held or module.memory_reserved(device) > reserved:
            held.clear()
            module.empty_cache()
            held.append(block(min(nbytes + _SPARE_BYTES, room)))
    with contextlib.suppress(torch.OutOfMemoryError):
        # The allocator prefers the gaps between live tensors, so take every one of those first.
        reserved = module.memory_reserved(device)
        size = 1 << (reserved - module.memory_allocated(device)).bit_length()
        while size >= _SMALLEST_BLOCK:
            if size <= reserved - module.memory_allocated(device):
                held.append(block(size))
                if module.memory_reserved(device) <= reserved:
                    continue
                held.pop()
                module.empty_cache()
            size //= 2
        # Blocks of up to 1 MiB come from a pool of their own.
        held += [block(_MIB) for _ in range(_SMALL_BLOCKS)]
        held.append(block(_SPARE_BYTES))
