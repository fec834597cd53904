"""The whole-model benchmark, on a tiny model."""

import json
import os
import sys
import threading
import time

import pytest

from moekit.bench.models.worker import EngineFailed, Worker
from tests import support
from tests.models import tiny


def bench(folder, *flags, **options):
    text = folder / "text.txt"
    text.write_text(" ".join(f"w{token}" for token in tiny.tokens(64)[0].tolist()))
    sizes = ["--prompt_tokens=40", "--decode_tokens=3", "--decode_context=9", "--quality_tokens=64"]
    files = [f"--model={folder}", f"--text={text}", f"--output={folder / 'records.jsonl'}"]
    common = ["--rounds=2", "--threads=1", "--quant_mode=int8", "--stock_dtype=float32"]
    result = support.run_python(
        "-m", "moekit.bench.model", *sizes, *files, *common, *flags, **options
    )
    return result, list(map(json.loads, (folder / "records.jsonl").read_text().splitlines()))


def test_reports_every_figure(tmp_path):
    result, records = bench(
        tiny.copy("granitemoe", tmp_path), env={"XDG_CACHE_HOME": str(tmp_path)}
    )
    assert result.returncode == 0, result.stderr
    assert "llama.cpp skipped: not built" in result.stdout
    timed = {(r["implementation"], r["case"]["phase"]): r for r in records if r["status"] == "ok"}
    for phase, tokens in (("prefill", 40), ("decode", 3)):
        ours, stock = timed["moekit", phase], timed["transformers", phase]
        assert ours["tokens_per_second"] == pytest.approx(tokens / ours["median_us"] * 1e6)
        ratio = stock["median_us"] / ours["median_us"]
        assert ours["speedup_over_transformers"] == pytest.approx(ratio)
        assert stock["kl"] < 1e-8 < ours["kl"] < 0.05 and stock["top1_agreement"] == 1
        assert 0 < ours["experts_share"] < 1 and ours["experts_time_over_alone"] > 0
        assert ours["load_seconds"] > 0 and ours["reopen_seconds"] > 0
        assert ours["peak_memory_bytes"] > 50e6


@pytest.mark.slow
def test_a_wrong_result_gets_no_time(tmp_path):
    tensors = tiny.read_tensors(tiny.copy("mixtral", tmp_path))
    tensors["lm_head.weight"] *= 1000  # Any rounding now changes the prediction entirely.
    tiny.write_tensors(tmp_path, tensors)
    result, records = bench(tmp_path, "--peers=none", "--quant_mode=int4")
    assert result.returncode == 1 and "strayed too far" in result.stderr
    assert [(record["status"], "median_us" in record) for record in records] == [("wrong", False)]


def test_closing_ends_an_engine_whose_reads_restart_after_a_signal(tmp_path):
    (tmp_path / "restarting.py").write_text(
        "import signal\n"
        "def Engine():\n"
        "    signal.siginterrupt(signal.SIGTERM, False)\n"
        "    return 'engine'\n"
    )
    worker = Worker(
        "restarting:Engine", {}, {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    )
    time.sleep(0.2)  # Lets it reach its read.
    closing = threading.Thread(target=worker.close, daemon=True)
    closing.start()
    closing.join(60)
    assert not closing.is_alive()


def test_an_engine_that_fails_says_why():
    with pytest.raises(EngineFailed, match="No module named 'absent'"):
        Worker("absent:Engine", {}, {})
