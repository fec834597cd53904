"""The benchmark, at a size that only shows that it works."""

import json

import pytest

from tests import support

TINY = ["--device=cpu", "--cases=none", "--batch=2", "--length=512", "--slots=5", "--heads=4"]
ONCE = ["--test_iter=1", "--warm_up_iter=0"]
# Runs the benchmark with a gather that loses its last row.
BROKEN = """
from moekit import _cli
from moekit.bench import sparse_kv
from moekit.bench.sparse_kv import cases

right = cases.select_kv
cases.select_kv = lambda *arguments, **options: right(*arguments, **options)[1][-1].zero_()
_cli.run(sparse_kv.main)
"""


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_checks_and_times_everything(tmp_path):
    output = tmp_path / "records.jsonl"
    flags = [*TINY, *ONCE, "--peers=eager", f"--output={output}"]
    result = support.run_python("-m", "moekit.bench.sparse_kv", *flags)
    assert result.returncode == 0, result.stderr
    found = {(r["case"]["op"], r["implementation"]): r for r in records(output)}
    assert all(r["status"] == "ok" and r["share_of_copy"] > 0 for r in found.values())
    assert {("gather", "torch indexing"), ("attention", "gather + sdpa")} < found.keys()
    assert found["gather", "moekit"]["bytes"] == 2 * 5 * 64 * (576 + 576 + 512) * 2
    assert found["attention", "moekit"]["operations"] == 2 * 2 * 5 * 64 * 4 * (576 + 512)


def test_a_wrong_result_gets_no_time(tmp_path):
    output = tmp_path / "records.jsonl"
    flags = [*TINY, *ONCE, "--op=gather", "--peers=none", f"--output={output}"]
    result = support.run_python("-c", BROKEN, *flags)
    assert result.returncode == 1 and "values differ" in result.stderr
    (record,) = records(output)
    assert record["status"] == "wrong" and "median_us" not in record


@pytest.mark.parametrize(
    ("flag", "message"), [("--length=100", "multiple of 128"), ("--batch=999999999", "GB of")]
)
def test_bad_sizes(flag, message):
    result = support.run_python("-m", "moekit.bench.sparse_kv", *TINY, flag)
    assert result.returncode == 2 and message in result.stderr
