"""The cases: the attention shapes of real models, and the edges that a kernel can get wrong."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from moekit._machine import require_memory
from moekit.golden.arrays import Array, to_dtype
from moekit.golden.case import Case, reproducible
from moekit.golden.cpu_attention.reference import attend


def build(
    rng: np.random.RandomState,
    *,
    heads: int,
    kv_heads: int,
    key_dim: int,
    value_dim: int,
    is_latent: bool,
    dtype: str,
    length: int,
    tokens: int,
    padding: Sequence[int],
    window: int,
    has_sinks: bool,
) -> dict[str, Array]:
    """The last `tokens` positions are queries. Sequence `i` starts with `padding[i]` masked ones.

    A `window` of 0 is none, and the scale is `key_dim ** -0.5`.
    """
    if min(heads, kv_heads, key_dim, value_dim) < 1 or heads % kv_heads:
        raise ValueError("sizes must be positive, and heads a multiple of kv_heads")
    if not 0 <= tokens <= length or window < 0:
        raise ValueError("tokens must be from 0 to length, and window at least 0")
    if is_latent and value_dim > key_dim:
        raise ValueError("a latent value is part of its key, so value_dim cannot exceed key_dim")
    cache = len(padding) * length * (20 * kv_heads * (key_dim + value_dim) + 16)
    queries = (len(padding) * tokens + 1) * heads * 12 * (key_dim + value_dim)
    require_memory(cache + queries + 40 * heads * length + 16 * length, "the case")
    rows = (len(padding), kv_heads, length)
    mask = np.arange(length) >= np.array(padding)[:, None]

    def draw(dim: int) -> Array:
        drawn = np.where(mask[:, None, :, None], rng.standard_normal((*rows, dim)), np.nan)
        return drawn.astype(np.float32).astype(to_dtype(dtype))

    keys = draw(key_dim)
    values = keys[..., :value_dim].copy() if is_latent else draw(value_dim)
    sequences, positions = np.nonzero(mask & (np.arange(length) >= length - tokens))
    # Twice the keys' size, so that the softmax is far from uniform.
    q = 2 * rng.standard_normal((len(positions), heads, key_dim)).astype(np.float32)
    sinks = {"sinks": 3 * rng.standard_normal(heads).astype(np.float32)} if has_sinks else {}
    out = attend(
        *(q, keys, values, sequences, positions),
        scale=key_dim**-0.5,
        window=window,
        sinks=sinks.get("sinks"),
        mask=mask,
    )
    return {
        "q": q,
        "keys": keys,
        "values": values,
        "sequences": sequences.astype(np.int32),
        "positions": positions.astype(np.int32),
        "mask": mask.astype(np.uint8),
        **sinks,
        "out": reproducible(out),
    }


def _case(
    name: str, seed: int, summary: str, heads: int, kv_heads: int, dim: int, **changes: Any
) -> Case:
    shape = {"heads": heads, "kv_heads": kv_heads, "key_dim": dim, "value_dim": dim}
    options = {"is_latent": False, "dtype": "float16", "window": 0, "has_sinks": False}
    batch = {"length": 150, "tokens": 1, "padding": [0]}
    return Case(name, seed, build, shape | options | batch | changes, summary)


CASES = (
    _case("decode", 1, "One token with Granite's heads", 16, 8, 64),
    _case("long", 2, "One token with Qwen3-30B's heads, deep in a text", 32, 4, 128, length=1100),
    _case("prefill", 3, "A prompt's second chunk", 8, 2, 64, tokens=100, dtype="bfloat16"),
    _case("padded", 4, "A batch whose padding is NaN", 4, 2, 32, tokens=90, padding=[0, 70, 150]),
    _case("window", 5, "A window and sinks", 8, 1, 64, tokens=140, window=50, has_sinks=True),
    _case("latent", 6, "MLA", 16, 1, 576, value_dim=512, is_latent=True, length=300, tokens=2),
    _case("odd_sizes", 7, "Sizes that fill no vector", 7, 1, 37, value_dim=21, tokens=9),
)
