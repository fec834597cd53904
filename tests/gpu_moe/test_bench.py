"""The benchmark, on the CPU with tiny sizes."""

import json

import pytest
import torch
from absl import flags
from absl.testing import flagsaver

from moekit import _cli
from moekit.bench.gpu_moe import layer
from moekit.bench.gpu_moe.__main__ import main
from moekit.bench.peers import torch_moe
from moekit.golden import loader
from moekit.kernels import GpuExperts
from tests.gpu_moe.layers import assert_right, to_tensors, train

TINY = "--device=cpu --hidden_size=64 --batch_size=2 --seq_len=150 --top_k=2 --warmup=0 --reps=1"
SMALL = f"{TINY} --hidden_size=128 --intermediate_size=128 --experts=5 --rounds=1"


@pytest.fixture
def bench(tmp_path):
    def run(arguments):
        output = tmp_path / "records.jsonl"
        with flagsaver.flagsaver(), pytest.raises(SystemExit) as stop:
            _cli.run(main, ["gpu_moe", *arguments.split(), f"--output={output}"])
        lines = output.read_text().splitlines() if output.exists() else []
        return stop.value.code, [json.loads(line) for line in lines]

    return run


def test_the_defaults_are_the_ones_users_know():
    defaults = {"hidden_size": 768, "num_hidden_layers": 8, "batch_size": 8, "seq_len": 512}
    defaults |= {"top_k": 1, "experts": ["2", "4", "8", "16"], "warmup": 10, "reps": 20}
    assert {name: flags.FLAGS[name].default for name in defaults} == defaults
    assert flags.FLAGS["mode"].default == "sync-probe"


def test_without_a_gpu_it_says_so_in_one_line(bench, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert bench("") == (2, [])
    (line,) = capsys.readouterr().err.splitlines()
    assert "needs a CUDA GPU" in line


@pytest.mark.parametrize("flag", ["--experts=1", "--passes=back", "--tokens=0", "--cuda_graph"])
def test_bad_flags(bench, flag):
    assert bench(f"--mode=layer {TINY} {flag}") == (2, [])


@pytest.mark.parametrize("peer", [torch_moe.masked, torch_moe.sorted_loop])
def test_the_loops_match_the_goldens(peer):
    def renamed(x, gate_up, down, expert_ids, routing_weights):
        return peer(x, gate_up, down, expert_ids, routing_weights)

    golden = loader.load("gpu_moe", "skewed").tensors
    assert_right(train(to_tensors(golden, "cpu", torch.float32), renamed), golden, torch.float32)


def test_running_out_of_memory_gets_a_row_and_the_sweep_goes_on(bench, capsys, monkeypatch):
    def hungry(x, gate_up, *rest):
        if len(gate_up) == 2:
            raise torch.OutOfMemoryError
        return torch_moe.sorted_loop(x, gate_up, *rest)

    monkeypatch.setitem(layer._LAYERS, "sorted", hungry)
    status, records = bench(f"--mode=layer {TINY} --experts=2,3")
    assert status == 0
    assert capsys.readouterr().out.count("skipped: out of memory") == 2
    timed = [(r["case"]["num_experts"], r["implementation"]) for r in records if "median_us" in r]
    first, second = [(2, "masked"), (2, "moekit")], [(3, "masked"), (3, "sorted"), (3, "moekit")]
    assert timed == first * 2 + second * 2
    assert {record["case"]["intermediate_size"] for record in records} == {128}


@pytest.mark.parametrize("mode", ["layer", "dispatch"])
@pytest.mark.parametrize("size", ["tokens", "seq_len", "experts", "hidden_size", "rounds"])
def test_a_size_that_cannot_fit_is_refused_before_any_work(bench, capsys, mode, size):
    assert bench(f"--mode={mode} {TINY} --{size}={10**12}") == (2, [])
    (line,) = capsys.readouterr().err.splitlines()
    assert " GB of memory, and " in line


def test_one_dropped_token_is_wrong_and_gets_no_time(bench, monkeypatch):
    def dropping(*arguments):
        return torch_moe.masked(*arguments).index_fill(0, torch.tensor([2]), 0)

    monkeypatch.setitem(layer._LAYERS, "moekit", dropping)
    status, records = bench(f"--mode=layer {TINY} --experts=2 --implementations=moekit")
    assert status == 1
    assert [(r["status"], "median_us" in r) for r in records] == [("wrong", False)] * 2
    assert "in row [2]" in records[0]["reason"]


def test_dispatch_mode(bench):
    status, records = bench(f"--mode=dispatch {TINY} --shape=granite-1b")
    assert status == 0
    assert [record["status"] for record in records] == ["ok"] * 6
    assert (records[0]["case"]["num_experts"], records[0]["case"]["hidden_size"]) == (32, 64)


def replace_kernels(monkeypatch, lost_token=None):
    """GpuExperts then runs the masked loop on its own weights, which needs no GPU."""

    def call(layer, x, ids, weights, out=None):
        triples = map(layer.dequantize, range(layer.num_experts))
        gate, up, down = map(torch.stack, zip(*triples, strict=True))
        y = torch_moe.masked(x.float(), torch.cat([gate, up], 1), down, ids, weights.float())
        if lost_token is not None:
            y[lost_token] = 0
        return y.to(x.dtype) if out is None else out.copy_(y)

    monkeypatch.setattr(GpuExperts, "__call__", call)


def test_formats_are_checked_and_timed_and_missing_peers_say_why(bench, monkeypatch):
    replace_kernels(monkeypatch)
    formats = ["bf16", "fp8", "int4", "group4"]
    chosen = f"--quant_mode={','.join(formats)} --implementations=moekit,vllm,marlin"
    status, records = bench(f"{SMALL} {chosen} --tokens=1,40")
    assert status == 0
    ours = {(r["case"]["quant_mode"], r["case"]["tokens"]): r for r in records if "bytes" in r}
    assert list(ours) == [(format, tokens) for format in formats for tokens in (1, 40)]
    expert = 3 * 128 * 128
    assert [ours["bf16", tokens]["bytes"] for tokens in (1, 40)] == [2 * 2 * expert, 5 * 2 * expert]
    assert ours["fp8", 1]["bytes"] == 2 * (expert + 3 * 4)
    assert ours["group4", 1]["bytes"] == 2 * expert * 4.5 / 8
    skipped = {(r["implementation"], r["reason"]) for r in records if "bytes" not in r}
    assert skipped == {("vllm", "needs a GPU"), ("marlin", "needs a GPU")}


def test_a_quantised_layer_that_loses_a_token_gets_no_time(bench, monkeypatch):
    replace_kernels(monkeypatch, lost_token=101)
    status, (record,) = bench(f"{SMALL} --quant_mode=fp8 --implementations=moekit --tokens=200")
    assert (status, record["status"], "median_us" in record) == (1, "wrong", False)
    assert "in row [101]" in record["reason"]


@pytest.mark.parametrize(
    "flag",
    [
        "--quant_mode=int3",
        "--mode=dispatch",
        "--passes=train",
        "--implementations=liger",
        "--implementations=marlin",
        f"--tokens={10**12}",
    ],
)
def test_bad_flags_with_quant_mode(bench, flag):
    assert bench(f"{SMALL} --quant_mode=fp8 {flag}") == (2, [])
