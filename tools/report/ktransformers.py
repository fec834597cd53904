"""Converts the records of KTransformers' benchmark, which have no schema_version."""

import contextlib
import dataclasses
import datetime
import re

from moekit.bench.harness.schema import SCHEMA_VERSION, Record
from moekit.bench.shapes import SHAPES, Shape
from moekit.tools.report.result import BadRecord, mapping, positive

_SIZES = ("expert_num", "num_experts_per_tok", "hidden_size", "intermediate_size", "qlen")
# ggml's formats, scales included. The name of any other format gives its width.
_GGML_BITS = {
    "q8_0": 8.5,
    "q6_k": 6.5625,
    "q5_k": 5.5,
    "q4_0": 4.5,
    "q4_k": 4.5,
    "q3_k": 3.4375,
    "q2_k": 2.625,
    "iq3_xs": 3.4375,
    "iq2_xxs": 2.0625,
}


def convert(record: Record) -> Record:
    parameters = mapping(record, "test_parameters")
    if not parameters:
        raise BadRecord("it has neither schema_version nor KTransformers' test_parameters")
    *sizes, tokens = (int(positive(parameters, key)) for key in _SIZES)
    shape = Shape(*sizes)
    if not 0 < shape.top_k <= shape.num_experts:
        raise BadRecord("num_experts_per_tok must be from 1 to expert_num")
    format = str(record.get("quant_mode", "unknown"))
    bits = _bits(format.lower())
    # Its own bandwidth counts an expert once for each token. It routes uniformly at random.
    distinct = shape.num_experts * (1 - (1 - shape.top_k / shape.num_experts) ** tokens)
    return {
        **{key: value for key, value in record.items() if key != "error"},  # It holds git's error.
        "schema_version": SCHEMA_VERSION,
        "benchmark": "cpu_moe",
        "implementation": "ktransformers",
        "case": {
            "shape": next((name for name, known in SHAPES.items() if known == shape), "custom"),
            **dataclasses.asdict(shape),
            "quant_mode": format,
            "routing": "uniform",
            "threads": parameters.get("CPUInfer_parameter"),
            "tokens": tokens,
        },
        "unix_time": _unix_time(record),
        # A mean, since that is all it keeps.
        "median_us": positive(record, "time_per_iteration_us"),
        "bytes": None if bits is None else distinct * shape.weights_per_expert * bits / 8,
        "operations": shape.operations(tokens),
    }


def _bits(format: str) -> float | None:
    for name, bits in _GGML_BITS.items():
        if format.startswith(name):
            return bits
    width = re.search(r"(?:int|fp|bf|f)(4|8|16|32)(?!\d)", format)
    return float(width[1]) if width else None


def _unix_time(record: Record) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        return max(datetime.datetime.fromisoformat(str(record.get("timestamp"))).timestamp(), 0)
    return None
