import json
import math
import multiprocessing
import shutil

import pytest

from moekit._cli import UsageError
from moekit.bench.harness import machine
from moekit.bench.harness.records import Recorder
from moekit.bench.harness.stats import Timing
from tests import support


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_rates_follow_from_the_median(tmp_path):
    path = tmp_path / "new folder" / "records.jsonl"
    timing = Timing([[1e-3, 2e-3], [6e-3]])
    Recorder("demo", path).add(
        case={"tokens": 4}, implementation="a", timing=timing, nbytes=4e6, operations=6e9
    )
    (record,) = read(path)
    expected = {
        "schema_version": 1,
        "iterations": 3,
        "total_time_seconds": 9e-3,
        "time_per_iteration_us": 3000,
        "median_us": 2000,
        "min_us": 1000,
        "max_us": 6000,
        "bandwidth_GBs": 2,
        "flops_TFLOPS": 3,
    }
    assert {key: record[key] for key in expected} == pytest.approx(expected)
    assert record["test_name"] == "demo/tokens=4"


def test_a_wrong_result_has_no_time_and_stays_valid_json(tmp_path):
    recorder = Recorder("demo", tmp_path / "r.jsonl")
    with pytest.raises(ValueError, match="cannot have a time"):
        recorder.add(case={}, implementation="a", status="wrong", timing=Timing([[1]]))
    recorder.add(case={}, implementation="a", status="wrong", error=math.inf)
    (record,) = read(tmp_path / "r.jsonl")
    assert record["error"] is None
    assert "median_us" not in record


def test_a_bad_path_fails_before_any_work(tmp_path):
    with pytest.raises(UsageError, match="cannot write records"):
        Recorder("demo", tmp_path)


def test_a_cut_off_line_does_not_swallow_the_next_record(tmp_path):
    path = tmp_path / "r.jsonl"
    path.write_text('{"half": ')
    Recorder("demo", path).add(case={}, implementation="a")
    half, whole = path.read_text().splitlines()
    assert (half, json.loads(whole)["implementation"]) == ('{"half": ', "a")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_processes_appending_at_once_keep_every_record(tmp_path):
    path = tmp_path / "r.jsonl"
    recorder = Recorder("demo", path)

    def append(name):
        for index in range(40):
            recorder.add(case={"index": index}, implementation=name, reason=name * 100_000)

    writers = [multiprocessing.get_context("fork").Process(target=append, args=n) for n in "abc"]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    found = sorted((record["implementation"], record["case"]["index"]) for record in read(path))
    assert found == [(name, index) for name in "abc" for index in range(40)]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_only_the_checkouts_own_commit_is_described(tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    support.run(*git, "init")
    support.run(*git, "commit", "--allow-empty", "-m", "Subject")
    assert machine.describe_commit(tmp_path)["dirty"] is False
    (tmp_path / "venv").mkdir()
    (tmp_path / "new").touch()
    described = machine.describe_commit(tmp_path)
    assert (described["commit_message"], described["dirty_files"]) == ("Subject", ["?? new"])
    assert machine.describe_commit(tmp_path / "venv")["commit"] is None
