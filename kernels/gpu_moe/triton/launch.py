"""Launches Triton kernels with little Python. A small layer's step is mostly such host time."""

from typing import Any

import torch
from torch import Tensor

_COMPILED: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any,
    programs: int,
    tensors: tuple[Tensor | None, ...],
    integers: tuple[int, ...],
    constants: tuple[Any, ...],
    warps: int,
    stages: int,
) -> None:
    """Runs `kernel[(programs,)](*tensors, *integers, *constants)` on the first tensor's device.

    The caller has checked that the other tensors are there too. The key has all that Triton
    specializes a kernel on, so a later call with the same key can go straight to the compiled code.
    """
    device = tensors[0].get_device()  # type: ignore[union-attr]
    key, addresses = [id(kernel), device, constants, warps, stages], []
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
    with torch.cuda.device(device):
        # The interpreter returns None, so its calls all come this way.
        _COMPILED[frozen] = kernel[(programs,)](
            *tensors, *integers, *constants, num_warps=warps, num_stages=stages
        )
