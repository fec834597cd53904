"""Reads the options and a layer's settings, and packs experts. It does not import vLLM."""

from collections.abc import Mapping
from typing import Any

import torch

from moekit.kernels.cpu_moe import CpuExperts, CpuPool
from moekit.kernels.formats import UNGATED

# The first value of each is its default.
_OPTIONS = {"format": ("int8", "int4"), "dense_format": ("int8", "exact")}
# Models read the weights of other layers themselves, such as routers and MLA's kv_b_proj.
_DENSE_NAMES = frozenset({"qkv_proj", "o_proj", "gate_up_proj", "down_proj", "lm_head"})
_ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "relu2_no_mul": UNGATED,
    "swigluoai": "gpt_oss",
}
_INTERLEAVED = "swigluoai"
_SWIGLU_SETTINGS = ("swiglu_limit", "swiglu_alpha", "swiglu_beta")


def refusal(what: str) -> ValueError:
    return ValueError(f"--quantization moekit does not support {what}")


def read_options(additional_config: object) -> dict[str, str]:
    """From `--additional-config '{"moekit": {"format": "int4"}}'`."""
    given = additional_config.get("moekit", {}) if isinstance(additional_config, Mapping) else {}
    if not isinstance(given, Mapping) or given.keys() - _OPTIONS.keys():
        names = " and ".join(_OPTIONS)
        raise ValueError(f'the "moekit" of --additional-config takes only {names}, got {given}')
    options = {name: given.get(name, values[0]) for name, values in _OPTIONS.items()}
    for name, value in options.items():
        if value not in _OPTIONS[name]:
            raise refusal(f"the {name} {value!r}: choose {' or '.join(_OPTIONS[name])}")
    return options


def dense_format(name: str, dtype: torch.dtype, asked: str) -> str | None:
    """What the dense layer `name` is packed as, or None if vLLM keeps it."""
    if name.rpartition(".")[2] not in _DENSE_NAMES:
        return None
    if asked == "exact":
        return "bf16" if dtype is torch.bfloat16 else None
    return asked


def check_layer(layer: Any) -> None:
    """Raises for whatever the layer does that `CpuExperts` would leave out."""
    config, activation = layer.moe_config, layer.activation.value
    if config.moe_parallel_config.use_ep:
        raise refusal("expert parallelism")
    if config.moe_parallel_config.tp_size > 1:
        raise refusal("tensor parallelism")
    if config.is_lora_enabled:
        raise refusal("LoRA: merge the adapter into the checkpoint")
    if layer.apply_router_weight_on_input:
        raise refusal("models that weight an expert's input, as Llama 4 does")
    if activation not in _ACTIVATIONS:
        raise refusal(f"the activation {activation}")
    for name in _SWIGLU_SETTINGS:
        if getattr(layer, name) is not None and (name, activation) != ("swiglu_limit", "silu"):
            raise refusal(f"{name} with the activation {activation}")


def pack(layer: Any, format: str, pool: CpuPool) -> CpuExperts:
    name = layer.activation.value
    activation = f"silu(limit={layer.swiglu_limit})" if layer.swiglu_limit else _ACTIVATIONS[name]

    def split(fused: torch.Tensor) -> tuple[Any, torch.Tensor]:
        if activation == UNGATED:
            return None, fused
        gate, up = (fused[:, ::2], fused[:, 1::2]) if name == _INTERLEAVED else fused.chunk(2, 1)
        return gate, up

    biases = {}
    if layer.moe_config.has_bias:
        gate_bias, up_bias = split(layer.w13_bias)
        biases = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": layer.w2_bias}
    weights = *split(layer.w13_weight), layer.w2_weight
    return CpuExperts.from_weights(*weights, format, activation=activation, pool=pool, **biases)
