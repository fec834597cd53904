"""What a configuration says of the keys and values that a model keeps."""

from typing import Any

_KINDS_WITHOUT_KEYS = frozenset({"linear_attention", "mamba", "conv", "mlp", "moe"})


def setting(config: Any, *names: str, default: int = 0) -> int:
    """The first of `names` that the text model has. Of a value for each layer, the largest."""
    values = [getattr(config.get_text_config(decoder=True), name, None) for name in names]
    values = [max(v, default=0) if isinstance(v, list) else v for v in values]
    return next((value for value in values if value), default)


def head_size(config: Any) -> int:
    heads = setting(config, "num_attention_heads", default=1)
    return setting(config, "head_dim", default=setting(config, "hidden_size") // heads)


def values_per_token(config: Any) -> int:
    """In one layer that has attention."""
    if rank := setting(config, "kv_lora_rank"):
        return rank + setting(config, "qk_rope_head_dim")
    return 2 * setting(config, "num_key_value_heads", "num_attention_heads") * head_size(config)


def cached_values(config: Any, context: int) -> int:
    """The keys and values that one sequence of `context` tokens keeps, in all layers."""
    return sum(kept_tokens(config, context)) * values_per_token(config)


def kept_tokens(config: Any, context: int) -> list[int]:
    """For each layer that has attention, the tokens that it still needs after `context`."""
    kinds = getattr(config.get_text_config(decoder=True), "layer_types", None)
    window = min(setting(config, "sliding_window", default=context), context)
    kinds = kinds or ["sliding_attention"] * setting(config, "num_hidden_layers")
    attending = (kind for kind in kinds if kind not in _KINDS_WITHOUT_KEYS)
    return [window if kind == "sliding_attention" else context for kind in attending]
