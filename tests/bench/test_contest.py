"""The benchmark's check, its choice of a peer's settings, and its search for tile sizes."""

import dataclasses
import itertools

import pytest
import torch

from moekit.bench.cpu_layer import autotune, contest
from moekit.bench.cpu_layer.check import Checker
from moekit.bench.cpu_layer.contest import Entry
from moekit.bench.cpu_layer.layer import Layer
from moekit.bench.harness.stats import Timing
from moekit.bench.harness.timing import Schedule
from moekit.bench.peers.engine import FORMATS, Setup
from moekit.bench.shapes import Shape
from moekit.bench.workload import LayerWeights, Workload
from moekit.kernels.cpu_moe import CpuPool, Tiling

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


@pytest.mark.parametrize("format", FORMATS)
def test_the_check_passes_the_layer_and_finds_each_fault(format):
    checker, batch = Checker(WORKLOAD, format), BATCHES[0][0]
    assert checker.check(make_layer(format), 1, batch).problem is None
    for name, fault in FAULTS.items():
        assert checker.check(spoil(make_layer(format), **fault), 1, batch).problem, name


def test_a_wrong_variant_gets_no_time_and_a_missing_peer_a_reason():
    wrong = spoil(make_layer(), batch=drop_an_expert)
    entries = [
        Entry("a", {"wrong": wrong, "right": make_layer()}),
        Entry("b", {}, unavailable="not built"),
    ]
    outcomes, _ = contest.run(
        entries, BATCHES, Checker(WORKLOAD, "int8"), [], Schedule(iterations=1), "test"
    )
    assert [(o.status, o.timing is not None) for o in outcomes] == [
        ("wrong", False),
        ("ok", True),
        ("skipped", False),
    ]
    assert (outcomes[1].candidate.variant, outcomes[2].reason) == ("right", "not built")


def test_a_peer_is_shown_at_its_best_variant_and_thread_count(monkeypatch):
    engines = {"x": make_layer(), "y": make_layer()}
    for engine in engines.values():
        engine.threads = [1, 2]
    heat = {("x", 1): 5, ("x", 2): 1.0, ("y", 1): 1.1, ("y", 2): 3}
    costs = iter([heat, {("x", 2): 1.2, ("y", 1): 1.05}])

    def measure(field, schedule, label):
        cost = next(costs)
        return {c: Timing([[cost[c.variant, c.threads]]]) for c in field}

    monkeypatch.setattr(contest, "measure", measure)
    checker = Checker(WORKLOAD, "int8")
    (outcome,), _ = contest.run([Entry("a", engines)], BATCHES, checker, [], Schedule(), "test")
    assert (outcome.candidate.variant, outcome.candidate.threads) == ("y", 1)
    assert outcome.timing.median == 1.05


def test_contenders_on_one_cursor_never_repeat_a_layers_batch():
    engine, batches = make_layer(), WORKLOAD.batches(1, "uniform")
    engine.prepare = lambda layer, batch, threads: lambda: (layer, id(batch))
    cursor = itertools.count()
    pair = [contest.rotation(engine, 1, batches, cursor) for _ in range(2)]
    seen = []
    for contender in (pair[0], pair[1], pair[1], pair[0]):
        contender.before_call()
        seen.append(contender.call())
    assert [layer for layer, _ in seen] == [0, 1, 0, 1]
    assert len(set(seen)) == 4


def test_the_search_keeps_real_gains_only_and_leaves_fixed_sizes(monkeypatch):
    def cost(tiling):
        gains = {"k_block": (512, 0.5), "n_block_down": (64, 0.99), "m_block": (128, 0.1)}
        factors = [gain for field, (best, gain) in gains.items() if getattr(tiling, field) == best]
        return float(torch.tensor(factors).prod())

    def measure(field, schedule, label):
        return {tiling: Timing([[cost(tiling)]] * 2) for tiling in field}

    monkeypatch.setattr(autotune, "measure", measure)
    found = autotune.search(make_layer(), WORKLOAD, 32, {"m_block": 32}, Schedule())
    assert found == Tiling(m_block=32, k_block=512)
