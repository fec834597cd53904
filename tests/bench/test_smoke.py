"""The commands, run as a user runs them but at tiny sizes."""

import json
import os
import re

import pytest

from tests import support

TINY = [
    "--expert_num=8",
    "--num_experts_per_tok=2",
    "--hidden_size=256",
    "--intermediate_size=128",
    "--layer_num=2",
    "--seconds=0",
    "--rounds=1",
]
KTRANSFORMERS_KEYS = """
    test_name quant_mode total_time_seconds iterations time_per_iteration_us bandwidth_GBs
    flops_TFLOPS timestamp test_parameters commit commit_message dirty dirty_files system_name
    node_name cpu_model memory_size_GB cpu_core_count cpu_socket_count
"""


@pytest.fixture
def moekit(tmp_path):
    def run(*arguments, status=0, **env):
        env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "OMP_NUM_THREADS": "1", **env}
        done = support.run_python("-m", "moekit.tools._command", *arguments, cwd=tmp_path, env=env)
        assert done.returncode == status, done.stderr
        return done

    return run


def read(path, implementation):
    records = map(json.loads, path.read_text().splitlines())
    return [record for record in records if record["implementation"] == implementation]


def test_all_runs_the_cpu_layer_into_records_that_the_report_reads(moekit, tmp_path):
    flags = [*TINY, "--qlen=1,40", "--quant_mode=int4", "--threads=1,2", "--test_iter=3"]
    flags += ["--peers=torch,ggml", "--k-block=128"]
    done = moekit("bench", "all", "--only=cpu_moe,model", "--flags=cpu_moe " + " ".join(flags))
    for text in ("vs torch", "ggml skipped: not built", "speed by thread count", "give --model"):
        assert text in done.stdout
    records = read(tmp_path / "results.jsonl", "moekit")
    cases = [(record["case"]["threads"], record["case"]["tokens"]) for record in records]
    assert cases == [(1, 1), (1, 40), (2, 1), (2, 40)]
    decode, prefill = records[:2]
    assert set(KTRANSFORMERS_KEYS.split()) <= set(prefill)
    assert prefill["test_parameters"] == {
        "expert_num": 8,
        "hidden_size": 256,
        "intermediate_size": 128,
        "max_len": 4096,
        "num_experts_per_tok": 2,
        "layer_num": 2,
        "qlen": 40,
        "warm_up_iter": 1,
        "test_iter": 3,
        "CPUInfer_parameter": 1,
    }
    assert prefill["operations"] == 6 * 40 * 2 * 256 * 128
    assert prefill["bytes"] == 4 * decode["bytes"] == prefill["packed_bytes"]
    assert prefill["tiling"]["k_block"] == 128
    assert 0.05 < prefill["error"] < 0.3
    peer = read(tmp_path / "results.jsonl", "torch")[1]
    ratio = peer["median_us"] / prefill["median_us"]
    assert prefill["speedup"]["torch"]["ratio"] == pytest.approx(ratio)
    assert "Compared: 8." in moekit("report", "results.jsonl", "--baseline=results.jsonl").stdout


def test_all_gives_a_run_only_the_flags_of_its_own_name(moekit):
    flags = ["--flags=gpu_moe --passes=train", "--flags=model --isa=avx2"]
    flags += ["--flags=gpu_experts --tokens=1", "--flags=gpu_model --n_cpu_moe=0"]
    listing = moekit("bench", "all", "--list", "--model=m", *flags).stdout
    assert {
        "gpu_moe --mode=layer --passes=train",
        "gpu_moe --quant_mode=bf16,fp8,int4 --tokens=1",
        "model --model=m --isa=avx2",
        "model --device=cuda --model=m --n_cpu_moe=0",
    } < {line.split("  ")[0] for line in listing.splitlines()}


def test_autotune_saves_a_table_that_a_later_run_uses(moekit, tmp_path):
    fixed = ["--m_block=96", "--k_block=0", "--n_block_up_gate=0", "--n_block_down=0"]
    common = ["bench", "cpu_moe", *TINY, "--qlen=4", "--quant_mode=int8", "--peers=none"]
    assert "untuned" in moekit(*common, *fixed, "--autotune").stdout
    moekit(*common, "--output=later.jsonl")
    assert read(tmp_path / "later.jsonl", "moekit")[0]["tiling"]["m_block"] == 96


def test_a_wrong_layer_gets_no_time_and_exits_1(tmp_path):
    program = """
from moekit import _cli
from moekit.bench import cpu_moe
from moekit.kernels import CpuExperts
right = CpuExperts.__call__
CpuExperts.__call__ = lambda self, x, ids, w, out: right(self, x, ids, w.roll(1, -1), out=out)
_cli.run(cpu_moe.main)
"""
    flags = [*TINY, "--qlen=4", "--quant_mode=int8", "--peers=none", "--output=r.jsonl"]
    done = support.run_python("-c", program, *flags, cwd=tmp_path)
    assert (done.returncode, "WRONG" in done.stdout) == (1, True), done.stderr
    (record,) = read(tmp_path / "r.jsonl", "moekit")
    assert (record["status"], "median_us" in record) == ("wrong", False)


def test_bad_usage_is_one_line_that_names_the_cause(tmp_path):
    other_hardware = "amx" if os.uname().machine == "aarch64" else "arm"
    causes = {
        "--shape=kimi-k2 --layer_num=1000": r"needs \d+\.\d GB of memory",
        "--qlen=9999999999": "needs .* of memory",
        "--qlen=1,x": "--qlen takes integers",
        "--quant_mode=int3": "--quant_mode takes any of",
        "--expert_num=4": "--num_experts_per_tok is above --expert_num",
        "--hidden_size=200000": "hidden_size must be from 1 to",
        "--k_block=100": "k_block must be a multiple of 64",
        "--isa=sse": "--isa=sse is not one of",
        "--numa_nodes=999": "999",
        "--model=x --shape=olmoe": "drop --shape",
        "--output=.": "cannot write records",
        "--hardware=z80": "preset 'z80'",
        f"--hardware={other_hardware}": "--isa=",
    }
    # One process for all, since importing torch takes seconds.
    program = """
import sys
from absl import flags
from moekit import _cli
from moekit.bench import cpu_moe
for line in sys.argv[1:]:
    flags.FLAGS.unparse_flags()
    try:
        _cli.run(cpu_moe.main, ["bench", *line.split()])
    except SystemExit as stop:
        print(stop.code)
"""
    done = support.run_python("-c", program, *causes, cwd=tmp_path)
    assert done.stdout.split() == ["2"] * len(causes), done.stderr
    for line, pattern in zip(done.stderr.splitlines(), causes.values(), strict=True):
        assert re.search(pattern, line)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    import tokenizers
    import torch

    folder = tmp_path_factory.mktemp("checkpoint")
    torch.manual_seed(0)
    config = transformers.GraniteMoeConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_local_experts=4,
        num_experts_per_tok=2,
        initializer_range=0.1,
    )
    transformers.GraniteMoeForCausalLM(config).save_pretrained(folder)
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(n): n for n in range(256)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    return folder


def test_a_checkpoint_supplies_the_shape_and_the_routing(moekit, checkpoint, tmp_path):
    flags = ["--qlen=8", "--quant_mode=int8", "--peers=none", *TINY[-2:], "--output=r.jsonl"]
    moekit("bench", "cpu_moe", f"--model={checkpoint}", *flags)
    (record,) = read(tmp_path / "r.jsonl", "moekit")
    assert (record["case"]["num_experts"], record["case"]["routing"]) == (4, "real")
    assert record["test_parameters"]["layer_num"] == 2


@pytest.mark.real_model
@pytest.mark.parametrize("layers", [6, 11, 22])  # The last has a huge or a cancelling first row.
def test_a_real_checkpoint_passes_its_check(tmp_path, layers):
    flags = ["--model=ibm-granite/granite-3.1-1b-a400m-instruct", f"--layer_num={layers}"]
    flags += ["--peers=none", "--qlen=32", "--seconds=0", "--rounds=1", "--output=r.jsonl"]
    done = support.run_python("-m", "moekit.bench.cpu_moe", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    int8, int4 = (record["error"] for record in read(tmp_path / "r.jsonl", "moekit"))
    assert 0.01 < int8 < 0.025 and 0.08 < int4 < 0.18


def test_quality_orders_the_formats(moekit, checkpoint, tmp_path):
    flags = ["--quant_mode=bf16,int8,int4", "--tokens=128", "--context=64", "--output=r.jsonl"]
    (tmp_path / "model").symlink_to(checkpoint)
    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 4)
    paths = ["--model=~/model", "--text=~/text", "--cache=~/kept"]
    done = moekit("bench", "quality", *paths, *flags, HOME=str(tmp_path))
    bf16, int8, int4 = (record["kl"] for record in read(tmp_path / "r.jsonl", "moekit"))
    assert 0 < bf16 < int8 < int4 / 10
    assert "skipped: not built" in done.stdout
    (kept,) = (tmp_path / "kept").iterdir()
    assert len(pytest.importorskip("safetensors.numpy").load_file(kept)["logits"]) == 128
