"""Registers the `quant_method` of packed folders with transformers.

This is imported while transformers may be only half imported itself. The quantizer needs all of it,
and moekit's kernels too, so it is imported only when a packed folder is opened.
"""

from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

_QUANT_METHOD = "moekit"


@register_quantization_config(_QUANT_METHOD)
class PackedConfig(QuantizationConfigMixin):
    def __init__(self, **settings: Any) -> None:
        self.quant_method = _QUANT_METHOD


@register_quantizer(_QUANT_METHOD)
class Entry(HfQuantizer):
    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        from moekit.kernels.models._quantizer import PackedQuantizer

        return PackedQuantizer(*arguments, **options)
