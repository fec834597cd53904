"""Every family knows what a case needs before it allocates."""

import dataclasses
import tracemalloc

import pytest

from moekit import _machine
from moekit.golden import registry

# Each change makes another term of the estimate the largest.
CHANGES = [
    ("expert_layer", "decode", {"tokens": 4000}),
    ("expert_layer", "decode", {"experts": 40}),
    ("expert_layer", "prefill", {"tokens": 2000, "hidden": 8, "intermediate": 400}),
    ("expert_layer", "decode", {"tokens": 2000, "experts": 300, "hidden": 2, "intermediate": 2}),
    ("gpu_experts", "fp8", {"experts": 12}),
    ("gpu_experts", "group4_k", {"tokens": 2000}),
    ("gpu_moe", "skewed", {"tokens": 2000}),
    ("gpu_moe", "top_1", {}),
    ("quant_all_reduce", "int8_sum_8", {"bs": 64}),
    ("quant_all_reduce", "int8_max_2", {"bs": 100, "ranksize": 200}),
    ("sparse_kv", "ragged", {"lengths": [10000]}),
    ("sparse_kv", "ragged", {"queries": 40}),
    ("cpu_attention", None, {"length": 4000}),
]


def test_every_family_is_tried():
    assert {family for family, _, _ in CHANGES} == set(registry.families())


@pytest.mark.parametrize(("family", "name", "changes"), CHANGES, ids=str)
def test_a_case_is_refused_below_its_peak_and_built_well_above(monkeypatch, family, name, changes):
    case = registry.find_case(family, name or next(iter(registry.cases(family))))
    case = dataclasses.replace(case, params={**case.params, **changes})
    tracemalloc.start()
    try:
        case.tensors()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    monkeypatch.setattr(_machine, "available_memory", lambda: 0.8 * peak)
    with pytest.raises(MemoryError, match=r"the case needs [\d.]+ MB of memory"):
        case.tensors()
    monkeypatch.setattr(_machine, "available_memory", lambda: 2.5 * peak)
    case.tensors()
