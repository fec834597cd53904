import pytest

from moekit.tools.report import baseline
from tests.report.samples import result


def verdicts(old, new):
    return [change.verdict for change in baseline.compare(old, new, min_change=0.03).changes]


@pytest.mark.parametrize(
    ("median_us", "noise", "verdict"),
    [
        (110, 0.005, "SLOWER"),
        (110, 0.05, "same"),
        (130, 0.05, "SLOWER"),
        (102, 0.0, "same"),
        (110, None, "SLOWER"),
        (90, 0.005, "faster"),
    ],
)
def test_a_change_counts_only_beyond_the_noise(median_us, noise, verdict):
    assert verdicts([result(100, noise=noise)], [result(median_us, noise=noise)]) == [verdict]


@pytest.mark.parametrize(
    "difference",
    [{"tokens": 2}, {"settings": {"isa": "amx"}}, {"implementation": "ggml"}, {"benchmark": "b"}],
)
def test_only_like_is_compared_with_like(difference):
    comparison = baseline.compare([result(100)], [result(900, **difference)], 0.03)
    assert [change.verdict for change in comparison.changes] == ["new"]
    assert len(comparison.not_rerun) == 1


def test_the_order_of_a_cases_keys_does_not_matter():
    new = result(200, case={"tokens": 1, "quant_mode": "int8"})
    assert verdicts([result(100)], [new]) == ["SLOWER"]


@pytest.mark.parametrize(
    "difference", [{"cpu_model": "Xeon"}, {"cpu_core_count": 64}, {"device_name": "H100"}]
)
def test_other_hardware_is_named_and_not_judged(difference):
    comparison = baseline.compare([result(100)], [result(900, **difference)], 0.03)
    assert not comparison.failures
    assert comparison.changes[0].ratio == pytest.approx(9)
    assert "hardware differs" in comparison.remarks()[0]
    assert str(*difference.values()) in comparison.remarks()[0]


def test_a_baseline_from_the_same_hardware_is_preferred():
    old = [result(100, unix_time=1), result(900, cpu_model="Xeon", unix_time=2)]
    assert verdicts(old, [result(200, node_name="another host of the same kind")]) == ["SLOWER"]


def test_repeated_runs_of_one_commit_widen_the_noise():
    times, new = (85, 115, 100), [result(120)]
    assert verdicts([result(time, commit="a") for time in times], new) == ["same"]
    assert verdicts([result(time, commit=str(time)) for time in times], new) == ["SLOWER"]


def test_a_slow_run_does_not_excuse_itself():
    new = [result(time, commit="b") for time in (100, 100, 200)]
    assert verdicts([result(100)], new) == ["SLOWER"]


def test_a_case_that_is_now_skipped_gets_a_row():
    skipped = result(status="skipped")
    assert verdicts([result()], [skipped]) == ["skipped"]
    assert verdicts([skipped], [skipped]) == []


def test_a_wrong_result_fails():
    assert baseline.compare([result()], [result(status="wrong")], 0.03).failures
