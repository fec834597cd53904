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
from vllm.platforms import current_platform

from moekit.kernels.cpu_moe import CpuExperts, CpuPool
from moekit.kernels.vllm import _layer


@functools.cache
def _pool() -> CpuPool:
    """As many threads as vLLM has given this worker."""
    return CpuPool(torch.get_num_threads())


class ExpertsMethod(OnlineMoEMethodBase):
    """Its base class holds a layer's weights only until all have arrived, and then calls `process`."""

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
        if isinstance(layer, RoutedExperts):
            _layer.check_layer(layer)
            format = _layer.read_format(get_current_vllm_config().additional_config)
            return ExpertsMethod(layer.moe_config, format)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
