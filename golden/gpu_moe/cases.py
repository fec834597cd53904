"""The named cases: a layer, its input, its output and all of its gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from moekit._machine import require_memory
from moekit.golden.arrays import Array, to_dtype
from moekit.golden.case import Case, reproducible
from moekit.golden.cpu_moe.cases import busiest_rows
from moekit.golden.gpu_moe.reference import with_gradients


def _exact(values: Array) -> Array:
    """Rounds to values that bf16, fp16 and fp32 all hold, so that one case serves the three."""
    return (np.round(values * 2**20) / 2**20).astype(np.float32).astype(to_dtype("bfloat16"))


def draw(
    rng: np.random.RandomState,
    *,
    tokens: int,
    experts: int,
    top_k: int,
    hidden: int,
    intermediate: int,
    activation: str = "silu",
    routing: str = "uniform",
    biases: bool = False,
) -> dict[str, Array]:
    """Draws the arguments of `with_gradients`."""
    if tokens < 0 or min(experts, hidden, intermediate) < 1 or not 1 <= top_k <= experts:
        raise ValueError("sizes must be positive, tokens at least 0 and top_k at most experts")
    if routing not in ("uniform", "skewed", "holes"):
        raise ValueError(f"routing must be uniform, skewed or holes, got {routing!r}")
    # Weights, tokens and their gradients, all in float64, as `with_gradients` holds them.
    weights_bytes = hidden * intermediate * (72 * experts + 16)
    by_token = tokens * (56 * hidden + 24 * experts + 56 * top_k)
    by_row = busiest_rows(routing, tokens, top_k, experts) * (40 * hidden + 112 * intermediate)
    biases_bytes = 48 * experts * (hidden + intermediate)
    require_memory(weights_bytes + biases_bytes + by_token + by_row, "the case")
    rows = intermediate if activation == "relu2" else 2 * intermediate
    floats = {
        "x": rng.standard_normal((tokens, hidden)),
        "gate_up": rng.standard_normal((experts, rows, hidden)) / np.sqrt(hidden),
        "down": rng.standard_normal((experts, hidden, intermediate)) / np.sqrt(intermediate),
        "dy": rng.standard_normal((tokens, hidden)),
    }
    if biases:
        floats["gate_up_bias"] = rng.standard_normal((experts, rows)) / 2
        floats["down_bias"] = rng.standard_normal((experts, hidden)) / 4
    if activation == "gpt_oss" or "limit" in activation:
        # The gradient jumps at a clamp. Odd eighths pass both clamps but round across neither.
        floats["x"] = np.round(floats["x"])
        floats["gate_up"] = np.round(floats["gate_up"] * 16) / 4
        floats["gate_up_bias"] = rng.randint(-4, 4, (experts, rows)) / 4 + 1 / 8

    weights = rng.uniform(0.5, 1.5, (tokens, top_k)) / top_k
    if routing == "holes":
        # Repeats and both "not here" ids, whose weights must never be read.
        ids = rng.randint(-1, experts + 1, (tokens, top_k))
        weights[(ids == -1) | (ids == experts)] = np.nan
    else:
        odds = np.arange(1.0, experts + 1) ** (3 if routing == "skewed" else 0)
        ids = np.argsort(rng.uniform(size=(tokens, experts)) * odds, kind="stable")[:, :top_k]
    routes: dict[str, Array] = {
        "expert_ids": ids.astype(np.int64),
        "routing_weights": weights.astype(np.float32),
    }
    return {**{name: _exact(values) for name, values in floats.items()}, **routes}


def build(rng: np.random.RandomState, **params: Any) -> dict[str, Array]:
    inputs = draw(rng, **params)
    results = with_gradients(**inputs, activation=params["activation"])
    return {**inputs, **{name: reproducible(values) for name, values in results.items()}}


def _case(name: str, seed: int, shape: Sequence[int], summary: str, **options: Any) -> Case:
    sizes = dict(zip(("tokens", "experts", "top_k", "hidden", "intermediate"), shape, strict=True))
    return Case(name, seed, build, {**sizes, "activation": "silu", **options}, summary)


# Shapes are (T, E, K, H, I). Never change a released row: add one.
CASES = (
    _case("skewed", 1, (150, 8, 2, 128, 128), "busy and idle experts", routing="skewed"),
    _case("top_1", 2, (45, 3, 1, 264, 272), "just past the widest tiles"),
    _case("ragged", 3, (19, 3, 2, 75, 97), "H and I odd"),
    _case("holes", 4, (33, 4, 3, 72, 80), "ids -1 and E, repeats", routing="holes", biases=True),
    _case("gelu", 5, (31, 3, 2, 64, 64), "GELU by erf", activation="gelu"),
    _case("gelu_tanh", 6, (31, 3, 2, 64, 64), "GELU by tanh", activation="gelu_tanh"),
    _case("gpt_oss", 7, (21, 4, 2, 96, 96), "clamps and biases", activation="gpt_oss", biases=True),
    _case(
        "silu_limit",
        8,
        (21, 3, 2, 64, 64),
        "SiLU with a limit of its own for the gate; both are reached",
        activation="silu(limit=6,gate_limit=5)",
        biases=True,
    ),
    _case(
        "silu_cap",
        9,
        (21, 3, 2, 64, 64),
        "SiLU with a scale, an offset and both tanh caps",
        activation="silu(scale=1.5,up_offset=0.5,gate_cap=2,up_cap=3)",
    ),
    _case(
        "relu2",
        10,
        (33, 4, 3, 72, 80),
        "no gate; ids -1 and E",
        activation="relu2",
        routing="holes",
        biases=True,
    ),
)
