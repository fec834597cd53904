"""The expert layer's named cases."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from moekit._machine import require_memory
from moekit.golden.arrays import Array, to_dtype
from moekit.golden.case import Case, reproducible
from moekit.golden.cpu_moe.reference import expert_layer, stacked


def draw_routing(
    rng: np.random.RandomState, routing: str, tokens: int, slots: int, top_k: int
) -> tuple[Array, Array]:
    weights = rng.uniform(0.5, 1.5, (tokens, top_k)) / top_k
    if routing == "holes":
        # Repeats and both "not here" ids, whose weights must never be read.
        ids = rng.randint(-1, slots + 1, (tokens, top_k))
        ids[:1] = -1
        weights[(ids == -1) | (ids == slots)] = np.nan
    else:
        popularity = {"uniform": np.ones(slots), "skewed": np.arange(1.0, slots + 1) ** 2}[routing]
        ids = np.argsort(rng.uniform(size=(tokens, slots)) * popularity, kind="stable")[:, :top_k]
    return ids.astype(np.int64), weights.astype(np.float32)


def busiest_rows(routing: str, tokens: int, top_k: int, experts: int) -> int:
    """About the most rows that one expert gets, which the reference multiplies together."""
    return tokens if routing == "skewed" else -(-tokens * top_k // experts)


def check_params(
    tokens: int,
    experts: int,
    slots: int,
    top_k: int,
    hidden: int,
    intermediate: int,
    dtype: str,
    routing: str,
) -> None:
    if tokens < 0 or min(experts, hidden, intermediate) < 1:
        raise ValueError("experts, hidden and intermediate must be positive, tokens at least 0")
    if not 1 <= top_k <= slots:
        raise ValueError(f"top_k must be from 1 to {slots}, got {top_k}")
    if dtype not in ("float32", "float16", "bfloat16"):
        raise ValueError(f"dtype must be float32, float16 or bfloat16, got {dtype!r}")
    if routing not in ("uniform", "skewed", "holes"):
        raise ValueError(f"routing must be uniform, skewed or holes, got {routing!r}")


def build(
    rng: np.random.RandomState,
    *,
    tokens: int,
    experts: int,
    top_k: int,
    hidden: int,
    intermediate: int,
    dtype: str = "float32",
    activation: str = "silu",
    routing: str = "uniform",
    gain: float = 1.0,
    biases: bool = False,
    expert_map: Sequence[int] | None = None,
    accumulate: bool = False,
) -> dict[str, Array]:
    """Draws a layer and its input, and computes `y`. `gain` is the RMS of the gate's output."""
    if expert_map is not None and not (
        isinstance(expert_map, list | tuple) and all(type(e) is int for e in expert_map)
    ):
        raise ValueError(f"expert_map must be a list of experts, got {expert_map}")
    slots = experts if expert_map is None else len(expert_map)
    check_params(tokens, experts, slots, top_k, hidden, intermediate, dtype, routing)
    matrix, busiest = intermediate * hidden, busiest_rows(routing, tokens, top_k, experts)
    by_token = tokens * (32 * hidden + 24 * slots + 40 * top_k)
    by_row = busiest * (24 * hidden + 64 * intermediate)
    biases_bytes = 16 * experts * (hidden + intermediate)
    require_memory(matrix * (16 * experts + 8) + biases_bytes + by_token + by_row, "the case")

    def normal(shape: tuple[int, ...], scale: float, dtype: str) -> Array:
        return (rng.standard_normal(shape) * scale).astype(np.float32).astype(to_dtype(dtype))

    gate = normal((experts, intermediate, hidden), gain / np.sqrt(hidden), "bfloat16")
    up = normal((experts, intermediate, hidden), gain / np.sqrt(hidden), "bfloat16")
    down = normal((experts, hidden, intermediate), 1 / np.sqrt(intermediate), "bfloat16")
    x = normal((tokens, hidden), 1.0, dtype)
    ids, weights = draw_routing(rng, routing, tokens, slots, top_k)

    options: dict[str, Array] = {}
    if biases:
        options["gate_bias"] = normal((experts, intermediate), 0.5 * gain, "float32")
        options["up_bias"] = normal((experts, intermediate), 0.5 * gain, "float32")
        options["down_bias"] = normal((experts, hidden), 0.25 * gain**2, "float32")
    if expert_map is not None:
        options["expert_map"] = np.array(expert_map, np.int64)
    if accumulate:
        options["accumulate_into"] = normal((tokens, hidden), 0.25 * gain**2, dtype)

    matrices = {"gate": gate, "up": up, "down": down}
    if activation == "relu2":
        del matrices["gate"]
        options.pop("gate_bias", None)

    layer = stacked(matrices.get("gate"), up, down)
    y = expert_layer(x, ids, weights, layer, experts, activation=activation, **options)
    inputs = {"x": x, "expert_ids": ids, "routing_weights": weights}
    return {**matrices, **inputs, **options, "y": reproducible(y)}


def _case(name: str, seed: int, shape: Sequence[int], summary: str, **options: Any) -> Case:
    sizes = dict(zip(("tokens", "experts", "top_k", "hidden", "intermediate"), shape, strict=True))
    params = {**sizes, "dtype": "float32", "activation": "silu", **options}
    return Case(name, seed, build, params, summary)


# Shapes are (T, E, K, H, I). Never change a released row: add one.
CASES = (
    _case("decode", 1, (1, 8, 4, 256, 128), "one token", dtype="bfloat16"),
    _case("prefill", 2, (150, 8, 2, 256, 128), "busy and idle experts", routing="skewed"),
    _case("ragged", 3, (19, 3, 2, 203, 97), "H and I odd", dtype="float16"),
    _case("holes", 4, (33, 4, 3, 128, 96), "ids -1 and E, repeated ids", routing="holes"),
    _case("gelu", 5, (9, 3, 2, 128, 128), "GELU by erf", activation="gelu"),
    _case("gelu_tanh", 6, (9, 3, 2, 128, 128), "GELU by tanh", activation="gelu_tanh"),
    _case(
        "gpt_oss",
        7,
        (21, 4, 2, 192, 192),
        "biases, with both clamps reached",
        activation="gpt_oss",
        gain=4.0,
        biases=True,
    ),
    _case(
        "mapped",
        8,
        (17, 4, 2, 128, 128),
        "a map that repeats and omits experts; biases; accumulate",
        routing="holes",
        expert_map=[3, 0, 3, 1, 0],
        biases=True,
        accumulate=True,
    ),
    _case(
        "silu_limit",
        9,
        (21, 3, 2, 128, 128),
        "SiLU with a limit of its own for the gate; both are reached",
        activation="silu(limit=6,gate_limit=5)",
        gain=3.0,
    ),
    _case(
        "silu_cap",
        10,
        (21, 3, 2, 128, 128),
        "SiLU with a scale, an offset and both tanh caps",
        activation="silu(scale=1.5,up_offset=0.5,gate_cap=4,up_cap=6)",
        gain=2.0,
    ),
    _case("relu2", 11, (21, 3, 2, 128, 203), "no gate; biases", activation="relu2", biases=True),
)
