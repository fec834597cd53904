"""Estimates from a configuration the GPU memory that generating takes beside the weights."""

import functools
from typing import Any

import torch

from moekit.kernels.models._cache_size import head_size, kept_tokens, setting, values_per_token
from moekit.kernels.models.graph._cache import SPARE_BYTES, capacity_for
from moekit.kernels.models.graph._prompts import MAX_TOKENS

# cuBLAS's workspaces on two streams, a graph's activations, and what sampling takes.
_FIXED_BYTES = 160 << 20
# The experts take a long prompt in chunks of this many tokens.
_EXPERT_TOKENS = 8192


def reserved_bytes(config: Any, dtype: torch.dtype, context: int) -> int:
    """For one sequence of `context` tokens, all of which may be the prompt."""
    size, cached = functools.partial(setting, config), values_per_token(config)
    hidden, heads = size("hidden_size"), size("num_attention_heads", default=1)
    if size("kv_lora_rank"):  # A prompt expands every head's keys and values.
        attention = 7 * heads * (size("qk_nope_head_dim") + size("qk_rope_head_dim"))
    else:
        attention = 4 * heads * head_size(config) + 3 * cached
    layer = capacity_for(context) * cached * dtype.itemsize
    cache = layer * len(kept_tokens(config, context))

    width = size("moe_intermediate_size", "intermediate_size")
    mlp = 3 * max(size("intermediate_size"), size("shared_expert_intermediate_size"))
    per_token = 4 * hidden + dtype.itemsize * (5 * hidden + max(attention, mlp))
    per_slot = dtype.itemsize * 2 * (hidden + width)
    slots = min(context, _EXPERT_TOKENS) * size("num_experts_per_tok", default=8)
    prompt = context * per_token + slots * per_slot
    # The graphs of short prompts keep a cache and activations of their own.
    short = min(context, MAX_TOKENS) * prompt // context
    short += MAX_TOKENS * cache // capacity_for(context)
    # A growing cache holds one layer twice, and a prompt runs beside the last one's spare context.
    return cache + layer + min(cache, SPARE_BYTES) + prompt + short + _FIXED_BYTES
