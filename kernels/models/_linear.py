"""Float32 linear layers whose weights stay in the checkpoint's bf16.

Once the experts are quantised, attention and the output head are most of what a decoded token
reads. Widening their weights as they are read halves that, and loses nothing.
"""

import torch
import torch.nn.functional as F

from moekit.kernels.base.cpu import CpuPool
from moekit.kernels.base.torch import ops
from moekit.kernels.cpu_matmul import multiply_plain

# Models only call these. Some others have their weight read, and must keep its type.
_NAMES = frozenset(
    {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"}
    | {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "in_proj_qkvz"}
)
# With more, widening the weights for torch's matrix product pays.
_STREAMED_TOKENS = 24
_WIDENED_VALUES = 1 << 22
_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")


class WideningLinear(torch.nn.Linear):
    def __init__(
        self, weight: torch.Tensor, bias: torch.nn.Parameter | None, pool: CpuPool
    ) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.weight = torch.nn.Parameter(weight, requires_grad=False)
        self.register_parameter("bias", bias)
        self._pool = pool

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight, bias = self.weight, self.bias
        if input.requires_grad or weight.requires_grad or not _fits(input, weight):
            return F.linear(input, weight.to(input.dtype), bias)
        if torch.compiler.is_compiling():
            y: torch.Tensor = torch.ops.moekit.widening_linear(self._pool.handle, input, weight)
        else:
            y = _linear(self._pool, input, weight)
        return y if bias is None else y.add_(bias)


def _fits(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """The model may have been moved or cast since it was loaded."""
    return (
        x.dtype is torch.float32
        and weight.dtype is torch.bfloat16
        and x.is_cpu
        and weight.is_cpu
        and weight.is_contiguous()
        and x.shape[-1] == weight.shape[1]
    )


def _linear(pool: CpuPool, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    x, columns = x.contiguous(), weight.shape[1]
    if x.numel() <= _STREAMED_TOKENS * columns:
        return multiply_plain(pool, x, weight)
    step = max(_WIDENED_VALUES // columns, 1)
    parts = [_float32_product(x, part.float()) for part in weight.split(step)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def _float32_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    # F.linear would use MKL, which runs at half oneDNN's speed on AMD's AVX-512 CPUs.
    if _HAS_ONEDNN and torch.backends.mkldnn.enabled:
        y: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        return y
    return F.linear(x, weight)


ops.define(
    "widening_linear(Tensor pool, Tensor x, Tensor weight) -> Tensor",
    _linear,
    lambda x, weight: x.new_empty((*x.shape[:-1], weight.shape[0])),
)


def narrow_linears(model: torch.nn.Module, pool: CpuPool) -> None:
    """Replaces each listed float32 layer whose values all fit bf16."""
    names = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    for name in names:
        if name.rpartition(".")[2] not in _NAMES:
            continue
        layer = model.get_submodule(name)
        weight = layer.get_parameter("weight").detach()
        if weight.dtype is torch.float32:
            narrow = weight.bfloat16().contiguous()
            step = max(_WIDENED_VALUES // weight.shape[1], 1)
            if all(
                map(torch.equal, map(torch.Tensor.float, narrow.split(step)), weight.split(step))
            ):
                model.set_submodule(name, WideningLinear(narrow, layer._parameters["bias"], pool))
