"""The CUDA library's functions, and the tensors that its kernels can take."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from moekit.kernels.base.cuda.library import Library, fields
from moekit.kernels.formats import CUSTOM_FIELDS, find_activation

_VECTOR_BYTES = 16

_CUSTOM = " ".join(CUSTOM_FIELDS)
_PASS = "dtype weights_dtype activation tokens top_k experts hidden_size width"

# fmt: off
_ROWS = fields("by_token by_row by_slot table", ints="dtype slot_dtype tokens top_k experts width")
LIBRARY = Library(
    Path(__file__).parents[1] / "libgpu_moe.so", gather=_ROWS, combine=_ROWS, row_dots=_ROWS,
    probe=fields(ints="arch"),
    dispatch=fields("expert_ids table scratch", ints="id_bytes slots top_k experts"),
    decode=fields("x gate_up down gate_up_bias down_bias expert_ids weights hidden y",
        ints="dtype weights_dtype activation id_bytes tokens top_k experts hidden_size width",
        floats=_CUSTOM),
    up=fields("x gate_up bias hidden pre table",
        ints="dtype activation slots experts hidden_size width",
        floats=_CUSTOM),
    project=fields("inputs weights bias result table",
        ints="dtype transpose slots experts depth width"),
    activation_grad=fields("dy down weights d_weights pre d_pre weighted partial_dots table",
        ints="dtype weights_dtype activation slots experts hidden_size width",
        floats=_CUSTOM),
    weight_grad=fields("by_token by_row result table",
        ints="dtype transpose slots experts token_width row_width"),
    forward=fields(
        "x gate_up down weights gate_up_bias down_bias expert_ids table pre y"
        " hidden outputs counts",
        ints=f"{_PASS} id_bytes", floats=_CUSTOM),
    backward=fields(
        "dy x gate_up down weights table pre dx d_gate_up d_down d_weights d_pre rows partial_dots",
        ints=_PASS, floats=_CUSTOM),
)
# fmt: on


@functools.cache
def _capability(device: int) -> int:
    if LIBRARY.declines(lambda: LIBRARY.query("probe", device)):
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@torch.compiler.assume_constant_result
def capability(device: int) -> int:
    """The GPU's compute capability, or 0 if the CUDA library is absent or cannot run there."""
    return _capability(device)


@functools.lru_cache(maxsize=256)
def activation_fields(activation: str) -> dict[str, float]:
    form = find_activation(activation)
    return {"activation": form.code, **dict(zip(CUSTOM_FIELDS, form.custom, strict=True))}


def declines(gate_up: Tensor, down: Tensor, is_named: bool) -> str | None:
    """The reasons that both CUDA back ends share."""
    if not down.is_cuda or down.dtype == torch.float32:
        return "needs bf16 or fp16 CUDA tensors"
    if not capability(down.get_device()):
        return "needs moekit built with nvcc, for this GPU and its driver"
    _, hidden, width = down.shape
    if hidden % 8 or width % 16:
        return "needs H a multiple of 8 and I a multiple of 16"
    if not (is_named or (gate_up.is_contiguous() and down.is_contiguous())):
        return "would copy the strided weights at each call"
    return None


def dense(tensor: Tensor) -> Tensor:
    """Returns the tensor, or a copy if it is strided or not aligned for vector loads."""
    if tensor.is_contiguous() and tensor.data_ptr() % _VECTOR_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
