"""Loads the CUDA library and calls it on torch's current stream."""

import ctypes
import functools
from pathlib import Path

import torch

_PATH = Path(__file__).with_name("libgpu_moe.so")

# As in cuda/common.cuh.
DTYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
ACTIVATIONS = {"silu": 0, "gelu": 1, "gelu_tanh": 2, "gpt_oss": 3}
VECTOR_BYTES = 16

# A letter for each argument after the device and the stream: p for a pointer, i for an int.
_SIGNATURES = {
    "dispatch": "pp" + "p" + "iiii",
    "gather": "pppp" + "iiiiii",
    "combine": "pppp" + "iiiiii",
    "row_dots": "pppp" + "iiiii",
    "decode": "ppppppppp" + "iiiiiiiii",
    "up": "pppppp" + "iiiiii",
    "project": "ppppp" + "iiiiii",
    "activation_grad": "ppppppppp" + "iiiiiii",
    "weight_grad": "pppp" + "iiiiii",
}


def is_built() -> bool:
    return _load() is not None


@functools.cache
def _load() -> ctypes.CDLL | None:
    if not _PATH.exists():
        return None
    library = ctypes.CDLL(str(_PATH))
    for name, letters in _SIGNATURES.items():
        function = getattr(library, f"moekit_{name}")
        function.argtypes = [ctypes.c_int if c == "i" else ctypes.c_void_p for c in "ip" + letters]
        function.restype = ctypes.c_char_p
    return library


def call(name: str, device: int, *arguments: int | None) -> None:
    stream = torch._C._cuda_getCurrentRawStream(device)
    _check(name, getattr(_load(), f"moekit_{name}")(device, stream, *arguments))


def _check(name: str, error: bytes | None) -> None:
    if error:
        raise RuntimeError(f"moekit's CUDA {name} failed: {error.decode()}")


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor, or a copy if it is strided or not aligned for vector loads."""
    if tensor.is_contiguous() and tensor.data_ptr() % VECTOR_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
