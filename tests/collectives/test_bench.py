"""//bench:all_reduce, as a user runs it."""

import json

import pytest

from moekit.bench.collectives.cost_model import Model
from tests import support

MODULE = "moekit.bench.all_reduce"
QUICK = ["--formats=int8", "--iterations=1", "--warm_up=0"]


def records(tmp_path, *arguments, launcher=("-m", MODULE), env=None):
    output = tmp_path / "records.jsonl"
    done = support.run_python(*launcher, *QUICK, f"--output={output}", *arguments, env=env)
    found = (
        [json.loads(line) for line in output.read_text().splitlines()] if output.exists() else []
    )
    return done, {record["implementation"]: record for record in found}


def test_the_sweep_reports_time_bytes_and_error(tmp_path):
    done, found = records(tmp_path, "--sizes_kib=1025", "--ranks=3", "--link_gbits=1")
    assert done.returncode == 0, done.stderr
    assert list(found) == ["gloo bf16", "gloo fp32", "moekit int8", "moekit prequantised"]
    ours, bf16 = found["moekit int8"], found["gloo bf16"]
    assert 0.006 < ours["error"] < 0.012 and ours["median_us"] > 0 and ours["predicted_us"] > 0
    if ours["wire_bytes"] is not None:
        assert 0.5 < ours["wire_bytes"] / bf16["wire_bytes"] < 0.53
    assert done.stdout.count("moekit int8") == 1


def test_a_wrong_result_is_not_timed(tmp_path):
    script = (
        f"from moekit import _cli; import {MODULE} as bench;"
        "bench.sweep.compressed_all_reduce = lambda x, *_, **__: x.mul_(2); _cli.run(bench.main)"
    )
    done, found = records(tmp_path, "--sizes_kib=16", launcher=("-c", script))
    assert done.returncode == 1 and "wrong result: moekit int8" in done.stderr
    assert found["moekit int8"]["status"] == "wrong" and "median_us" not in found["moekit int8"]


def test_it_joins_torchrun_for_the_layer(tmp_path):
    launcher = [
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", MODULE),
    ]
    arguments = "--mode=layer", "--tokens=1", "--ranks=5"
    done, found = records(tmp_path, *arguments, launcher=launcher, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr
    assert [record["case"]["ranks"] for record in found.values()] == [2, 2, 2]


def test_kernels(tmp_path):
    done, found = records(tmp_path, "--mode=kernels", "--sizes_kib=100")
    assert done.returncode == 0, done.stderr
    assert found["moekit"]["ceilings"]["copy_GBs"] > 0 and "reduce and quantise" in done.stdout


@pytest.mark.parametrize(
    "arguments", ["--sizes_kib=99999999999", "--mode=layer --tokens=1000000000000"]
)
def test_a_refusal_on_the_ranks_is_one_line(tmp_path, arguments):
    done, _ = records(tmp_path, *arguments.split())
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert " GB of memory, and " in line


def test_the_model_favours_compression_only_on_slow_links_and_large_tensors():
    def gain(gbits, count):
        model = Model(link=gbits * 1e9 / 8, message=30e-6, codec=5e9)
        return model.ring_seconds(2 * count, 64) / model.compressed_seconds(count, 64)

    assert gain(0.001, 1 << 26) == pytest.approx(256 / 132, rel=1e-3)
    assert gain(1, 1 << 26) > 1.8 and gain(400, 1 << 26) < 1 and gain(10, 1 << 13) < 1
