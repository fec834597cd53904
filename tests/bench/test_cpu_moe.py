"""The CPU benchmark's check, its rotation through the layers, and its search for tile sizes."""

import dataclasses
import itertools

import pytest
import torch

from moekit.bench.cpu_moe import autotune
from moekit.bench.cpu_moe.case import Case, Engines, rotation
from moekit.bench.cpu_moe.check import Checker
from moekit.bench.cpu_moe.layer import Layer
from moekit.bench.harness.ceilings import Probe
from moekit.bench.harness.runner import Runner
from moekit.bench.harness.schema import READ, peak_name
from moekit.bench.harness.stats import Timing
from moekit.bench.harness.timing import Schedule, TimedCall
from moekit.bench.harness.workload import LayerWeights, Workload
from moekit.bench.peers.engine import Setup
from moekit.bench.shapes import Shape
from moekit.kernels.cpu_moe import CpuPool, Tiling
from moekit.kernels.formats import FLOAT_PACKED_FORMATS

SHAPE = Shape(16, 8, 128, 128)
WORKLOAD = Workload("w", [LayerWeights.synthetic(SHAPE)] * 2)
BATCHES = WORKLOAD.batches(32, "uniform")


def make_layer(format="int8"):
    return Layer(Setup(WORKLOAD.layers, format, [1], 32), CpuPool(1), None, 64, {})


def spoil(engine, *, batch=lambda batch: batch, output=lambda y: None):
    prepare = engine.prepare

    def spoiled(layer, given, threads):
        def call():
            y = prepare(layer, batch(given), threads)()
            output(y)
            return y

        return call

    engine.prepare = spoiled
    return engine


def drop_an_expert(batch):
    return dataclasses.replace(batch, ids=batch.ids.index_fill(1, torch.tensor([0]), -1))


FAULTS = {
    "dropped expert": {"batch": drop_an_expert},
    "wrong experts": {"batch": lambda b: dataclasses.replace(b, ids=(b.ids + 1) % 16)},
    "unwritten row": {"output": lambda y: y[5].fill_(torch.nan)},
    "zero row": {"output": lambda y: y[5].zero_()},
    "scaled": {"output": lambda y: y.mul_(1.1)},
    "shifted rows": {"output": lambda y: y.copy_(y.roll(1, 0))},
}


@pytest.mark.parametrize("format", FLOAT_PACKED_FORMATS)
def test_the_check_passes_the_layer_and_finds_each_fault(format):
    checker, batch = Checker(WORKLOAD, format), BATCHES[0][0]
    assert checker.check(make_layer(format), 1, batch).problem is None
    for name, fault in FAULTS.items():
        assert checker.check(spoil(make_layer(format), **fault), 1, batch).problem, name


def test_a_wrong_variant_gets_no_time_and_a_missing_peer_a_reason():
    wrong = spoil(make_layer(), batch=drop_an_expert)
    right = make_layer()
    loaded = [Engines("a", {"wrong": wrong, "right": right}), Engines("b", {}, {}, "not built")]
    probes = [Probe(name, 1, TimedCall(lambda: None)) for name in (READ, peak_name(right.isa))]
    runner = Runner("test", None, Schedule(iterations=1))
    case = Case(WORKLOAD, "int8", 1, "uniform", 32, 64)
    records = case.run(runner, loaded, Checker(WORKLOAD, "int8"), probes)
    assert [(r["status"], r.get("variant"), "median_us" in r) for r in records] == [
        ("wrong", "wrong", False),
        ("ok", "right", True),
        ("skipped", None, False),
    ]
    assert records[2]["reason"] == "not built"


def test_calls_on_one_cursor_never_repeat_a_layers_batch():
    engine, batches = make_layer(), WORKLOAD.batches(1, "uniform")
    engine.prepare = lambda layer, batch, threads: lambda: (layer, id(batch))
    cursor = itertools.count()
    pair = [rotation(engine, 1, batches, cursor) for _ in range(2)]
    seen = []
    for timed in (pair[0], pair[1], pair[1], pair[0]):
        timed.before_call()
        seen.append(timed.call())
    assert [layer for layer, _ in seen] == [0, 1, 0, 1]
    assert len(set(seen)) == 4


def test_the_search_keeps_real_gains_only_and_leaves_fixed_sizes(monkeypatch):
    def cost(tiling):
        gains = {"k_block": (512, 0.5), "n_block_down": (64, 0.99), "m_block": (128, 0.1)}
        factors = [gain for field, (best, gain) in gains.items() if getattr(tiling, field) == best]
        return float(torch.tensor(factors).prod())

    def measure(calls, schedule, label):
        return {tiling: Timing([[cost(tiling)]] * 2) for tiling in calls}

    monkeypatch.setattr(autotune, "measure", measure)
    found = autotune.search(make_layer(), WORKLOAD, 32, {"m_block": 32}, Schedule())
    assert found == Tiling(m_block=32, k_block=512)
