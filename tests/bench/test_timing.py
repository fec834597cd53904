import contextlib
import itertools
import types

import pytest

from moekit.bench.harness import ceilings, devices, display, timing
from moekit.bench.harness.stats import Timing, speedup
from moekit.bench.harness.timing import Schedule, TimedCall, measure


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only when a test spends it."""
    state = types.SimpleNamespace(now=0.0)
    state.perf_counter = lambda: state.now

    def spend(seconds):
        state.now += seconds

    state.spending = lambda seconds: lambda: spend(seconds)
    monkeypatch.setattr(timing, "time", state)
    monkeypatch.setattr(devices, "time", state)
    monkeypatch.setattr(timing, "wait_until_idle", lambda: True)
    return state


def test_only_the_call_is_timed(clock):
    @contextlib.contextmanager
    def turn():
        clock.now += 100
        yield
        clock.now += 100

    timed = TimedCall(clock.spending(2), clock.spending(50), turn)
    assert measure({"a": timed}, Schedule(iterations=7))["a"].samples == [2] * 7


def test_warm_up_is_not_counted(clock):
    costs = iter([9, 9, *[1] * 100])
    timed = TimedCall(lambda: clock.spending(next(costs))())
    assert set(measure({"a": timed}, Schedule(warm_up=2))["a"].samples) == {1}


@pytest.mark.parametrize(("iterations", "rounds"), [(1, 5), (5, 5), (13, 5), (4, 1)])
def test_iterations_are_exact(clock, iterations, rounds):
    schedule = Schedule(warm_up=0, iterations=iterations, rounds=rounds)
    result = measure({"a": TimedCall(clock.spending(1))}, schedule)["a"]
    assert len(result.samples) == clock.now == iterations
    assert all(result.rounds)


def test_seconds_set_each_implementations_number_of_calls(clock):
    calls = {cost: TimedCall(clock.spending(cost)) for cost in (0.125, 100)}
    timings = measure(calls, Schedule(seconds=4, rounds=4))
    assert [len(result.samples) for result in timings.values()] == [32, 4]


def test_implementations_take_turns_and_each_leads_a_round(clock):
    log = []
    calls = {name: TimedCall(lambda name=name: log.append(name)) for name in "abc"}
    measure(calls, Schedule(warm_up=0, iterations=3, rounds=3))
    assert "".join(log) == "abc" + "bca" + "cab"


def test_a_ceiling_is_the_rate_of_its_best_probe(clock):
    probes = [ceilings.Probe("read_GBs", 8, TimedCall(clock.spending(cost))) for cost in (4, 2)]
    calls = {"other": TimedCall(clock.spending(1)), **ceilings.calls(probes)}
    assert ceilings.rates(measure(calls, Schedule(iterations=2))) == {"read_GBs": 4}


def test_summaries():
    result = Timing([[1, 2], [3], [4, 100]])
    assert result.median == 3
    assert result.spread == pytest.approx(2 / 3)
    assert Timing([[1, 2, 3], [1, 2, 3]]).noise == 0
    assert Timing([[1, 1], [2, 2]]).noise == pytest.approx(1.2533 * 0.5 / 1.5, rel=1e-4)
    assert (Timing([[1]]).noise, Timing([[1]]).spread) == (None, None)


def test_drift_that_both_share_does_not_widen_a_speedup():
    ours = Timing([[1], [2], [4]])
    shared = speedup(ours, over=Timing([[3], [6], [12]]))
    assert (shared.ratio, *shared.interval) == pytest.approx((3, 3, 3))
    low, high = speedup(ours, over=Timing([[12], [6], [3]])).interval
    assert low < 1 < 3 < high


def test_waiting_for_idle_notices_a_spinning_thread(monkeypatch):
    spent = itertools.count()
    fake = types.SimpleNamespace(sleep=lambda _: None, process_time=lambda: next(spent))
    monkeypatch.setattr(timing, "time", fake)
    assert not timing.wait_until_idle()
    fake.process_time = lambda: 5.0
    assert timing.wait_until_idle()


def test_a_remark_does_not_widen_its_column():
    text = display.table(["name", "a", "b"], [["x", "10", "2"], ["y", "skipped: no memory"]])
    assert text.splitlines() == ["name   a  b", "x     10  2", "y     skipped: no memory"]
