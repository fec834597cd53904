"""Fills free memory with 0xFF, which reads as NaN in a float and as -1 in an integer."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_PERTURB = -1, -3, -6
# glibc fills each new block with the complement of the low byte; 0 would switch that off.
_FILL_WITH_ONES = 0x100
_MIB = 1 << 20
_SMALLEST_BLOCK = 512
_SMALL_BLOCKS = 16


def _mallopt(parameter: int, value: int) -> None:
    if function := getattr(ctypes.CDLL(None), "mallopt", None):
        function(parameter, value)


def steady_allocator() -> None:
    """Left alone, glibc moves these limits with a process's history, and page faults with them."""
    _mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
    _mallopt(_M_TRIM_THRESHOLD, 1024 * _MIB)


@contextlib.contextmanager
def poisoned(device: torch.device, nbytes: int) -> Iterator[None]:
    """What the body allocates holds poison: all of it on the host, about `nbytes` on a device."""
    if device.type != "cpu":
        _poison_cache(device, nbytes)
    _mallopt(_M_PERTURB, _FILL_WITH_ONES)
    try:
        yield
    finally:
        _mallopt(_M_PERTURB, 0)


def _poison_cache(device: torch.device, nbytes: int) -> None:
    module: Any = torch.get_device_module(device)

    def block(size: int) -> torch.Tensor:
        return torch.full((size,), 0xFF, dtype=torch.uint8, device=device)

    module.empty_cache()
    held = []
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
        held.append(block(min(nbytes + 64 * _MIB, module.mem_get_info(device)[0] // 2)))
