"""The functions of _ptx.py for Triton's interpreter, which runs no PTX.

The interpreter keeps each tensor in a NumPy array. Working on those is much faster than
spelling the instructions out in Triton.
"""

from typing import Any

import numpy as np
import torch
import triton.language as tl


def _words(*values: Any) -> list[Any]:
    arrays = (v.handle.data if isinstance(v, tl.tensor) else getattr(v, "value", v) for v in values)
    return [np.array(array, np.uint32, order="C") for array in np.broadcast_arrays(*arrays)]


def _tensor(array: Any, dtype: Any) -> Any:
    tensor = tl.full(array.shape, 0, dtype)
    tensor.handle.data = array
    return tensor


def prmt(low: Any, high: Any, selector: Any) -> Any:
    low, high, selector = (words[..., None] for words in _words(low, high, selector))
    nibbles = selector >> np.arange(0, 16, 4) & 15
    picked = np.take_along_axis(np.concatenate([low, high], -1).view(np.int8), nibbles & 7, -1)
    return _tensor(np.where(nibbles < 8, picked, picked >> 7).view(np.uint32)[..., 0], tl.uint32)


def fma2(pair: Any, factor: Any, addend: Any, dtype: Any) -> Any:
    half = torch.bfloat16 if dtype == tl.bfloat16 else torch.float16
    a, b, c = (torch.from_numpy(words).view(half) for words in _words(pair, factor, addend))
    return _tensor((a.double() * b + c).to(half).view(torch.uint32).numpy(), tl.uint32)


def halves(pair: Any, dtype: Any) -> Any:
    return _tensor(_words(pair)[0][..., None].view(np.uint16), tl.uint16).to(dtype, bitcast=True)


def doubled(value: Any) -> Any:
    return value.to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001


def load4(words: Any) -> Any:
    words = words.to(tl.pointer_type(tl.uint32))
    return [tl.load(words + index) for index in range(4)]


def finished(sums: Any) -> Any:
    return sums


def _nothing() -> None:
    """Kernels run one after the other."""


start_next = wait_for_previous = _nothing
