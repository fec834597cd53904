"""The loop that checks, times and records, and the tables of its records."""

import pytest
import torch

from moekit._cli import WrongResult
from moekit.bench.harness import runner as runner_module
from moekit.bench.harness import tables
from moekit.bench.harness.runner import Implementation, Runner, Verdict
from moekit.bench.harness.stats import Timing
from moekit.bench.harness.timing import Schedule, TimedCall

NOTHING = TimedCall(lambda: None)


@pytest.fixture
def runner():
    return Runner("demo", None, Schedule(warm_up=0, iterations=1))


def raising(error):
    def call():
        raise error

    return call


def outcomes(records):
    return [(r["status"], r["reason"], "median_us" in r) for r in records]


def test_only_what_is_right_is_timed_and_a_wrong_result_fails_the_run_last(runner):
    never = TimedCall(raising(AssertionError("timed")))
    records = runner.run(
        {"tokens": 1},
        [
            Implementation("a", lambda: Verdict(0.5, "off by half"), never),
            Implementation("b", Verdict(obstacle="not built"), never),
            Implementation("c", raising(KeyError("x")), never),
            Implementation("moekit large", raising(torch.OutOfMemoryError()), never),
            Implementation("moekit", lambda: Verdict(0.01, extra={"syncs": 0}), NOTHING),
        ],
    )
    assert outcomes(records) == [
        ("wrong", "off by half", False),
        ("skipped", "not built", False),
        ("skipped", "failed: KeyError: 'x'", False),
        ("skipped", "out of memory", False),
        ("ok", None, True),
    ]
    assert (records[-1]["error"], records[-1]["syncs"]) == (0.01, 0)
    text = tables.table(records, tables.IMPLEMENTATION, {"error": tables.column("error")})
    assert "WRONG: off by half" in text and text.endswith("0.01")
    with pytest.raises(WrongResult, match="a in demo/tokens=1: off by half"):
        runner.finish()


def test_a_fault_of_ours_is_not_skipped(runner):
    with pytest.raises(KeyError):
        runner.run({}, [Implementation("moekit", raising(KeyError("x")), NOTHING)])


def test_running_out_of_memory_while_timing_hides_no_wrong_result(runner):
    hungry = Implementation("moekit", Verdict(), TimedCall(raising(torch.OutOfMemoryError())))
    records = runner.run({}, [hungry, Implementation("a", Verdict(problem="zeros"), NOTHING)])
    assert outcomes(records) == [("skipped", "out of memory", False), ("wrong", "zeros", False)]


def test_of_several_variants_the_fastest_in_the_full_timing_is_recorded(runner, monkeypatch):
    trial = {"w": 5, "x": 1.0, "y": 1.1, "z": 1.12}
    costs = iter([trial, {"x": 1.2, "y": 1.05}])

    def measure(calls, *_, **__):
        cost = next(costs)
        return {item: Timing([[cost[item.variant["id"]]]]) for item in calls}

    monkeypatch.setattr(runner_module, "measure", measure)
    variants = [
        Implementation("a", Verdict(), NOTHING, variant={"id": id}, extra={"id": id})
        for id in trial
    ]
    (record,) = runner.run({}, variants)
    assert (record["id"], record["median_us"]) == ("y", 1.05e6)
    assert record["tried"] == [{"id": id, "median_us": s * 1e6} for id, s in trial.items()]


def test_a_speedup_is_over_the_fastest_baseline_of_the_same_case():
    def record(tokens, us):
        return {"case": {"tokens": tokens}, "status": "ok" if us else "wrong", "median_us": us}

    speedup = tables.speedup([record(1, 30), record(1, 20), record(2, 5), record(3, None)])
    assert [speedup(record(tokens, 10)) for tokens in (1, 2, 3)] == ["2.00x", "0.50x", "-"]


@pytest.mark.parametrize(("seconds", "warns"), [([1, 1.1, 1.2], False), ([1, 2, 4], True)])
def test_a_large_spread_brings_a_warning(seconds, warns, capsys):
    call = TimedCall(iter(seconds).__next__, times_itself=True)
    runner = Runner("demo", None, Schedule(warm_up=0, iterations=3))
    (record,) = runner.run({}, [Implementation("moekit", Verdict(), call)])
    assert record["median_us"] == seconds[1] * 1e6
    assert ("spread of 75%, so ratios" in capsys.readouterr().err) == warns


def test_variants_are_tried_with_the_cache_as_cold_as_in_the_full_timing(monkeypatch):
    runner, steps = Runner("demo", None, Schedule(iterations=1, seconds=0, cold_cache=True)), []
    monkeypatch.setattr(runner.device, "evict_cache", lambda: steps.append("evict"))
    call = TimedCall(lambda: steps.append("call"))
    runner.run({}, [Implementation("a", Verdict(), call, variant={"id": id}) for id in "xy"])
    assert len(steps) > 8 and steps == ["evict", "call"] * (len(steps) // 2)
