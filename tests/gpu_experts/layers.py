"""Seeded layers and inputs in every format, and the checks that the tests share."""

import functools

import numpy as np
import torch

from moekit.golden.compare import EXACT, assert_close
from moekit.golden.cpu_moe import expert_layer
from moekit.golden.gpu_experts import cases, layer_tolerance
from moekit.golden.gpu_experts.formats import FIELDS, TABLES
from moekit.golden.loader import to_torch
from moekit.kernels import GpuExperts
from moekit.kernels.formats.group4 import MATRIX_TYPES
from moekit.kernels.gpu_experts import Fp8Blocks

# Each way of storing a layer, as its format and its table.
STORED = {
    "fp8": ("fp8", "q4_0"),
    "int8": ("int8", "q4_0"),
    "int4": ("int4", "q4_0"),
    "bf16": ("bf16", "q4_0"),
    "mxfp4": ("group4", "mxfp4"),
    "q4_0": ("group4", "q4_0"),
    "symmetric": ("group4", "int4"),
    "wide": ("group4_wide", "wide"),
    "offset": ("group4_offset", "q4_0"),
    "offset_bf": ("group4_offset", "int4"),
    "zero": ("group4_zero", "q4_0"),
    "zero_bf": ("group4_zero", "int4"),
    "q4_k": ("group4_k", "q4_0"),
    "mixed_rotated_down": ("group4_k+int8", "q4_0"),
    "mixed_rotated_up": ("int4+group4", "mxfp4"),
    "mixed_tables": ("group4+group4_wide", "mxfp4+wide"),
}
# A long call repeats this many tokens, so that its reference is cheap. No tile is a multiple of it.
DISTINCT_TOKENS = 61


def triples_of(arrays, format, table):
    """The experts of a golden case, as `from_experts` takes them."""

    def matrix(name, format, table, expert):
        if f"{name}_{FIELDS[format][0]}" not in arrays:
            return None
        fields = [to_torch(arrays[f"{name}_{field}"][expert]) for field in FIELDS[format]]
        if format in ("group4", "group4_wide"):
            fields.append(TABLES[table][0])
        kind = {**MATRIX_TYPES, "fp8": Fp8Blocks}.get(format)
        return kind(*fields) if kind else fields[0]

    each = cases.encodings(format, table)
    experts = len(arrays[f"down_{FIELDS[each['down'][0]][0]}"])
    return [[matrix(name, *each[name], expert) for name in each] for expert in range(experts)]


def biases_of(arrays):
    return {name: to_torch(array) for name, array in arrays.items() if name.endswith("_bias")}


def layer_of(arrays, format, table, kind=GpuExperts, **options):
    triples = triples_of(arrays, format, table)
    return kind.from_experts(triples, len(triples), format, **biases_of(arrays), **options)


def random_arrays(stored, experts=6, hidden=384, width=256, **params):
    format, table = STORED[stored]
    sizes = {"tokens": 0, "experts": experts, "top_k": 1, "hidden": hidden, "intermediate": width}
    return cases.build(np.random.RandomState(0), **sizes, format=format, table=table, **params)


class Problem:
    """A layer, with what its reference needs."""

    def __init__(self, layer, biases=()):
        self.layer, self.biases = layer, dict(biases)
        self.weights = functools.cache(
            lambda expert: [m if m is None else m.cpu() for m in layer.dequantize(expert)]
        )

    def inputs(self, tokens, top_k=3, dtype=torch.bfloat16, *, holes=False, seed=0):
        """x, ids and routing weights. A token may repeat an id. `holes` adds skipped ones."""
        generator, experts = torch.Generator().manual_seed(seed), self.layer.num_experts
        shape = min(tokens, DISTINCT_TOKENS), top_k
        x = torch.randn(shape[0], self.layer.hidden_size, generator=generator).to(dtype)
        ids = torch.randint(-holes, experts + holes, shape, generator=generator)
        weights = (0.5 + torch.rand(shape, generator=generator)) / top_k
        weights[(ids < 0) | (ids == experts)] = torch.nan
        rows = torch.arange(tokens) % DISTINCT_TOKENS
        return [tensor[rows].to(self.layer.device) for tensor in (x, ids, weights)]

    def reference(self, x, ids, weights):
        """Runs the reference once for each distinct token."""
        experts = self.layer.num_experts
        ids = ids.where((ids >= 0) & (ids < experts), -1)
        whole = torch.cat([t.cpu().contiguous().view(torch.uint8) for t in (x, ids, weights)], 1)
        first = {}
        rows = [first.setdefault(row.tobytes(), at) for at, row in enumerate(whole.numpy())]
        distinct, inverse = np.unique(rows, return_inverse=True)
        inputs = (tensor.cpu()[distinct] for tensor in (x, ids, weights))
        options = {"activation": self.layer.activation, **self.biases}
        return expert_layer(*inputs, self.weights, experts, **options)[inverse]

    def assert_right(self, y, x, ids, weights, *, tokens=None):
        width = min(self.layer.hidden_size, self.layer.intermediate_size)
        tolerance = layer_tolerance(self.layer.format, x.dtype, tokens=tokens, width=width)
        name = f"{self.layer} on {len(x)} tokens"
        assert_close(y.cpu(), self.reference(x, ids, weights), tolerance, dtype=x.dtype, name=name)


@functools.lru_cache(32)
def random_problem(stored, device, *sizes, activation="silu", **params):
    """`sizes` are the experts, H and I."""
    arrays = random_arrays(stored, *sizes, activation=activation, **params)
    layer = layer_of(arrays, *STORED[stored], device=device, activation=activation)
    return Problem(layer, biases_of(arrays))


def assert_same_bits(actual, expected):
    assert_close(actual, expected, EXACT)
