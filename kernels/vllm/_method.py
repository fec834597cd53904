"""The classes that vLLM calls. Importing this registers them."""

import functools
from typing import Any, Self

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)
from vllm.platforms import current_platform

from moekit.kernels.cpu_matmul import PackedMatrix
from moekit.kernels.cpu_moe import CpuExperts, CpuPool
from moekit.kernels.vllm import _layer


@functools.cache
def _pool() -> CpuPool:
    """As many threads as vLLM has given this worker."""
    return CpuPool(torch.get_num_threads())


class ExpertsMethod(OnlineMoEMethodBase):
    """Its base class holds a layer's weights only until all of them have arrived."""

    def __init__(self, moe: Any, format: str) -> None:
        super().__init__(moe)
        self._format = format
        self._experts: CpuExperts | None = None

    @property
    def supports_eplb(self) -> bool:
        return False

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        # vLLM calls this when the layer is complete, and again when the model is.
        if layer.w2_weight.numel():
            self._experts = _layer.pack(layer, self._format, _pool())
            for weight in (layer.w13_weight, layer.w2_weight):
                weight.data = weight.new_empty(0)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        """vLLM runs the shared experts itself."""
        assert self._experts is not None
        return self._experts(x, topk_ids, topk_weights)


class _PackedDense:
    """Multiplies by a packed copy of the weight, because torch is slow in bf16 on many CPUs."""

    def __init__(self, format: str) -> None:
        super().__init__()
        self._format = format

    def process_weights_after_loading(self, layer: Any) -> None:
        self._matrix = PackedMatrix(layer.weight.data, self._format, pool=_pool())
        # A new parameter, since an embedding may share the old one.
        layer.weight = torch.nn.Parameter(layer.weight.data.new_empty(0), requires_grad=False)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        y = self._matrix(x)
        return y if bias is None else y.add_(bias)


class LinearMethod(_PackedDense, UnquantizedLinearMethod):
    pass


class HeadMethod(_PackedDense, UnquantizedEmbeddingMethod):
    pass


@register_quantization_config("moekit")
class Config(QuantizationConfig):
    def __init__(self) -> None:
        super().__init__()
        if not current_platform.is_cpu():
            raise _layer.refusal(f"{current_platform.device_name}: it needs vLLM's CPU build")

    def get_name(self) -> str:
        return "moekit"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """vLLM calls this only for a checkpoint that is already quantised."""
        raise _layer.refusal("quantised checkpoints or packed folders: give the original model")

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        config = get_current_vllm_config()
        options = _layer.read_options(config.additional_config)
        if isinstance(layer, RoutedExperts):
            _layer.check_layer(layer)
            return ExpertsMethod(layer.moe_config, options["format"])
        format = _layer.dense_format(prefix, config.model_config.dtype, options["dense_format"])
        if isinstance(layer, LinearBase):
            return LinearMethod(format) if format else UnquantizedLinearMethod()
        return HeadMethod(format) if format and isinstance(layer, ParallelLMHead) else None
