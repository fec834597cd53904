"""The quantised GPU layer's named cases."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from moekit._machine import require_memory
from moekit.golden.arrays import Array, to_dtype
from moekit.golden.case import Case, reproducible
from moekit.golden.cpu_moe.cases import busiest_rows, check_params, draw_routing
from moekit.golden.cpu_moe.reference import ExpertWeights, expert_layer
from moekit.golden.gpu_experts.formats import FIELDS, TABLES, dequantize, draw


def encodings(format: str, table: str) -> dict[str, tuple[str, str]]:
    """Each matrix's format and table. In "A+B", A is for gate and up, and B for down."""
    formats, tables = str(format).split("+"), str(table).split("+")
    if len(formats) > 2 or not FIELDS.keys() >= set(formats):
        raise ValueError(f"format must be one or two of {', '.join(FIELDS)}, got {format!r}")
    if len(tables) > 2 or not TABLES.keys() >= set(tables):
        raise ValueError(f"table must be one or two of {', '.join(TABLES)}, got {table!r}")
    inward = formats[0], tables[0]
    return {"gate": inward, "up": inward, "down": (formats[-1], tables[-1])}


def stored_weights(tensors: Mapping[str, Array], format: str, table: str) -> ExpertWeights:
    """Serves the experts of a case, whose tensors have names such as "up_scales"."""

    def matrix(name: str, format: str, table: str, expert: int) -> Array | None:
        if f"{name}_{FIELDS[format][0]}" not in tensors:
            return None
        fields = {field: tensors[f"{name}_{field}"][expert] for field in FIELDS[format]}
        return dequantize(format, table, fields)

    each = encodings(format, table)
    return lambda expert: [matrix(name, *each[name], expert) for name in each]


def build(
    rng: np.random.RandomState,
    *,
    tokens: int,
    experts: int,
    top_k: int,
    hidden: int,
    intermediate: int,
    format: str,
    table: str = "q4_0",
    dtype: str = "bfloat16",
    activation: str = "silu",
    routing: str = "holes",
    gain: float = 1.0,
    biases: bool = False,
) -> dict[str, Array]:
    """Draws a layer's stored tensors and its input, and computes `y`.

    `table` names a group format's levels and the type of its scales. `gain` is about the RMS of
    the gate's output.
    """
    check_params(tokens, experts, experts, top_k, hidden, intermediate, dtype, routing)
    each = encodings(format, table)
    if activation == "relu2":
        del each["gate"]
    by_token = tokens * (32 * hidden + 24 * experts + 40 * top_k)
    by_row = busiest_rows(routing, tokens, top_k, experts) * (24 * hidden + 64 * intermediate)
    # Floats are drawn in float64, and codes as bytes. The reference widens two experts at a time.
    by_weight = (24 if "values" in FIELDS[each["up"][0]] + FIELDS[each["down"][0]] else 3) * experts
    weights_bytes = (by_weight + 64) * intermediate * hidden + 16 * experts * (
        hidden + intermediate
    )
    require_memory(weights_bytes + by_token + by_row, "the case")

    def normal(shape: tuple[int, ...], scale: float, dtype: str) -> Array:
        return (rng.standard_normal(shape) * scale).astype(np.float32).astype(to_dtype(dtype))

    tensors: dict[str, Array] = {}
    options: dict[str, Array] = {}
    for name, encoding in each.items():
        rows, columns = (hidden, intermediate) if name == "down" else (intermediate, hidden)
        size = (1 if name == "down" else gain) / np.sqrt(columns)
        matrix = draw(rng, *encoding, (experts, rows, columns), size)
        tensors |= {f"{name}_{field}": values for field, values in matrix.items()}
        if biases:
            size = 0.25 * gain**2 if name == "down" else 0.5 * gain
            options[f"{name}_bias"] = normal((experts, rows), size, "float32")
    x = normal((tokens, hidden), 1.0, dtype)
    ids, weights = draw_routing(rng, routing, tokens, experts, top_k)
    layer = stored_weights(tensors, format, table)
    y = expert_layer(x, ids, weights, layer, experts, activation=activation, **options)
    inputs = {"x": x, "expert_ids": ids, "routing_weights": weights}
    return {**tensors, **inputs, **options, "y": reproducible(y)}


def _case(name: str, seed: int, summary: str, shape: Sequence[int] = (), **options: Any) -> Case:
    names = "tokens", "experts", "top_k", "hidden", "intermediate"
    sizes = dict(zip(names, shape or (21, 4, 3, 384, 256), strict=True))
    defaults = {"format": name, "table": "q4_0", "dtype": "bfloat16", "activation": "silu"}
    return Case(name, seed, build, {**sizes, **defaults, **options}, summary)


# Every case has skipped and repeated ids. Shapes are (T, E, K, H, I). Never change a released row.
CASES = (
    _case("fp8", 1, "e4m3 in whole blocks"),
    _case(
        "fp8_short_blocks",
        2,
        "the last blocks are short, as gpt-oss's are; biases",
        (21, 4, 3, 320, 192),
        format="fp8",
        biases=True,
    ),
    _case("int8", 3, "bf16 weights, for the layer to round"),
    _case("int4", 4, "bf16 weights, for the layer to round"),
    _case("mxfp4", 5, "e2m1 levels with bf16 scales", format="group4", table="mxfp4"),
    _case("group4", 6, "the levels -8 to 7 with fp16 scales"),
    _case("group4_wide", 7, "levels that fill a byte", table="wide"),
    _case("group4_offset", 8, "a scale and an offset for each group"),
    _case("group4_zero", 9, "zero points with bf16 scales", table="int4"),
    _case("group4_k", 10, "multiples of units that 256 columns share"),
    _case("mixed", 11, "down in a format of its own", format="group4_k+int8"),
)
