"""Launches Triton kernels with little Python. A small layer's step is mostly such host time."""

import functools
from typing import Any

import torch
from torch import Tensor

_COMPILED: dict[tuple[Any, ...], Any] = {}


@functools.cache
def major_capability(device: torch.device) -> int:
    """9 for Hopper, and 0 under the interpreter."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def launch(
    kernel: Any,
    programs: int,
    tensors: tuple[Tensor | None, ...],
    integers: tuple[int, ...],
    constants: tuple[Any, ...],
    warps: int,
    stages: int,
    early: bool = False,
) -> None:
    """Runs `kernel[(programs,)](*tensors, *integers, *constants)` on the first tensor's device.

    The caller has checked that the other tensors are there too. The key has all that Triton
    specializes a kernel on, so a later call with the same key can go straight to the compiled code.

    From sm_90 on, an `early` kernel may start before the one before it ends, and must wait for it.
    """
    device = tensors[0].get_device()  # type: ignore[union-attr]
    key, addresses = [id(kernel), device, constants, warps, stages, early], []
    for tensor in tensors:
        address = 0 if tensor is None else tensor.data_ptr()
        addresses.append(address)
        key += None if tensor is None else tensor.dtype, address % 16 == 0
    for integer in integers:
        key += integer == 1, integer % 16 == 0, integer >> 31
    compiled = _COMPILED.get(frozen := tuple(key))
    if compiled is not None and device == torch._C._cuda_getDevice():
        stream = torch._C._cuda_getCurrentRawStream(device)
        compiled[programs, 1, 1](*addresses, *integers, *constants, stream=stream)
        return
    options = {"num_warps": warps, "num_stages": stages}
    if early and major_capability(tensors[0].device) >= 9:  # type: ignore[union-attr]
        options["launch_pdl"] = True
    with torch.cuda.device(device):
        # The interpreter returns None, so its calls all come this way.
        _COMPILED[frozen] = kernel[(programs,)](*tensors, *integers, *constants, **options)
