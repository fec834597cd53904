"""The whole-model benchmark, on a tiny model."""

import json
import os
import sys
import threading
import time
import types

import pytest
import torch

from moekit._cli import UsageError
from moekit.bench.models import divergence, engines, memory, speed, subject
from moekit.bench.models.loaded import LoadedModel
from moekit.bench.models.random_model import RandomModel
from moekit.bench.models.worker import Case, EngineFailed, Worker
from moekit.bench.peers import llama_cpp
from moekit.bench.shapes import MODEL_SHAPES
from moekit.kernels.models import pack_model
from tests import support
from tests.models import tiny

LLAMA_CPP = llama_cpp.library_path("native")
needs_llama_cpp = pytest.mark.skipif(not LLAMA_CPP.exists(), reason="llama.cpp is not built")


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


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def built_llama_cpp(cache, monkeypatch):
    """Only the library comes from the user's cache."""
    monkeypatch.setattr(llama_cpp, "library_path", lambda _: LLAMA_CPP)


def in_process(engine, source):
    engine.load(source)
    worker = types.SimpleNamespace(call=lambda method, *given: getattr(engine, method)(*given))
    return LoadedModel("engine", None, {}, worker)


def judge(model, reference, case, limit, **variant):
    settings = model.worker.call("settings", case)
    model.variants[case] = {name: values[0] for name, values in settings.items()} | variant
    logits = reference.logits(case.context, case.rows[-1])[case.phase == "decode" :]
    return model.check(case, [(case.rows[-1], logits)], limit)


def test_reports_every_figure(tmp_path, cache):
    result, records = bench(tiny.copy("granitemoe", tmp_path))
    assert result.returncode == 0, result.stderr
    assert "llama.cpp skipped: not built" in result.stdout
    timed = {(r["implementation"], r["case"]["phase"]): r for r in records if r["status"] == "ok"}
    for phase, tokens in (("prefill", 40), ("decode", 3)):
        ours, stock = timed["moekit", phase], timed["transformers", phase]
        assert ours["tokens_per_second"] == pytest.approx(tokens / ours["median_us"] * 1e6)
        ratio = stock["median_us"] / ours["median_us"]
        assert ours["speedup_over_transformers"] == pytest.approx(ratio)
        assert stock["kl"] < 1e-8 < ours["kl"] < 0.005 and stock["top1_agreement"] == 1
        assert ours["load_seconds"] > 0 and ours["reopen_seconds"] > 0
        assert ours["peak_memory_bytes"] > 50e6
    # Attention, the router, two norms and two experts in each layer; the head; 13 cached tokens.
    layer = 128 * (128 + 64 + 64 + 128 + 8 + 2) + 2 * 3 * 128 * 96 + 13 * 2 * 64
    assert stock["token_bytes"] == 4 * (2 * layer + 128 + 96 * 128) > 2 * ours["token_bytes"]
    assert ours["share_of_read"] == pytest.approx(
        ours["token_bytes"] * ours["tokens_per_second"] / 1e9 / ours["ceilings"]["read_GBs"]
    )


def test_the_random_models_check_passes_int4_and_fails_a_dropped_expert(cache):
    random = RandomModel("tiny", MODEL_SHAPES["tiny"])
    text, limit = random.text(), random.kl_limit({})
    cases = [Case("prefill", (tuple(text[:64]),)), speed.decode_case(text, 40, 2, 32)]
    engine = engines.Moekit("int4", "exact", "float32", torch.get_num_threads())
    model = in_process(engine, random.for_moekit("int4"))
    assert [judge(model, random, case, limit).status for case in cases] == ["ok", "ok"]
    for layer in engine._model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(
            lambda _, given: (*given[:2], given[2] * torch.tensor([1, 0, 1, 1]))
        )
    assert [judge(model, random, case, limit).status for case in cases] == ["wrong", "wrong"]


def test_the_wide_random_model_computes_the_narrow_ones_function(cache):
    random = RandomModel("tiny", MODEL_SHAPES["tiny"])
    engine = engines.Stock("float32", torch.get_num_threads())
    model = in_process(engine, random.for_transformers())
    verdict = judge(model, random, speed.decode_case(random.text(), 0, 1, 8), 1)
    assert verdict.extra["kl"] < random.dropped_kl / 1000


@needs_llama_cpp
@pytest.mark.parametrize("attention", ["flash attention", "plain attention"])
def test_llama_cpp_continues_from_the_references_cache(attention, built_llama_cpp):
    random = RandomModel("tiny", MODEL_SHAPES["tiny"])
    model = in_process(llama_cpp.LlamaCpp("native", 1, 2), random.for_llama_cpp("int8", "native"))
    case = speed.decode_case(random.text(), 40, 2, 16)
    verdict = judge(model, random, case, 1, attention=attention)
    assert verdict.extra["kl"] < random.dropped_kl / 100


def test_a_packed_folder_is_its_own_reference(tmp_path, cache):
    pack_model(tiny.published("qwen3_moe"), folder := tmp_path / "packed", "int4")
    packed = subject.Checkpoint(str(folder), None, tmp_path / "unread.txt")
    engine = engines.Moekit(None, "exact", "float32", torch.get_num_threads())
    model = in_process(engine, packed.for_moekit(None))
    assert engine.formats() == ("int4", "exact")
    limit = packed.kl_limit({"format": "int4", "dtype": "float32"})
    verdict = judge(model, packed, speed.decode_case(tiny.tokens(64)[0].tolist(), 9, 1, 32), limit)
    assert verdict.status == "ok" and verdict.extra["kl"] > 0 and limit < 0.01
    with pytest.raises(UsageError, match="cannot read a packed folder"):
        packed.for_llama_cpp("int4", "native")


@needs_llama_cpp
def test_both_engines_run_a_gguf_file(built_llama_cpp, tmp_path):
    random = RandomModel("tiny", MODEL_SHAPES["tiny"])
    folder, file = random.for_moekit("int4")["name_or_dir"], random.for_llama_cpp("int4", "native")
    gguf = subject.Checkpoint(str(folder), str(file.path), tmp_path / "unread.txt")
    ours = engines.Moekit("int4", "exact", "float32", torch.get_num_threads())
    case = speed.decode_case(random.text(), 40, 2, 16)
    for model in (
        in_process(ours, gguf.for_moekit("int4")),
        in_process(llama_cpp.LlamaCpp("native", 1, 2), gguf.for_llama_cpp(None, "native")),
    ):
        assert 0 < judge(model, gguf, case, 1).extra["kl"] < random.dropped_kl / 50


@pytest.mark.parametrize("size", ["layers", "judged", "prompt", "depth", "decoded", "batch"])
def test_a_size_that_cannot_fit_is_refused(size):
    def require(layers=2, **changes):
        random = RandomModel("tiny", MODEL_SHAPES["tiny"].with_layers(layers))
        counts = {"judged": 8, "prompt": 8, "depth": 8, "decoded": 8, "batch": 1} | changes
        return memory.require_for_moekit(random, ["int8"], memory.Tokens(**counts))

    assert 13e6 < require() < 16e6  # Its experts have 12.6 million weights.
    with pytest.raises(MemoryError, match="GB of memory, and"):
        require(**{size: 10**11})


def test_a_checkpoint_knows_its_sizes(tmp_path):
    checkpoint = subject.Checkpoint(str(tiny.copy("granitemoe", tmp_path)), None, tmp_path)
    assert (checkpoint.vocabulary, checkpoint.cached_values(5)) == (96, 5 * 2 * 2 * 64)
    weights = sum(tensor.numel() for tensor in tiny.read_tensors(tmp_path).values())
    assert checkpoint.weight_bytes(8) == pytest.approx(weights, rel=0.02)
    assert memory.stock_obstacle(checkpoint, "float32", 0) is None
    assert "GB of memory" in memory.stock_obstacle(checkpoint, "float32", 10**15)


def test_a_gguf_file_needs_nothing_beside_it(tmp_path, cache, monkeypatch):
    gguf = pytest.importorskip("gguf")
    monkeypatch.setattr(llama_cpp, "quantize", lambda values, type, _: gguf.quantize(values, type))
    random = RandomModel("tiny", MODEL_SHAPES["tiny"])
    path, tokens = random.for_llama_cpp("int8", "native").path, random.text()[:8]
    alone = subject.Checkpoint(str(path), None, tmp_path / "unread.txt")
    assert alone.cached_values(8) == random.cached_values(8)
    kl = divergence.by_token(random.logits((), tokens), alone.logits((), tokens))["kl"]
    assert kl.mean() < random.dropped_kl / 100


def test_a_missing_gguf_is_refused_by_name(tmp_path):
    with pytest.raises(UsageError, match=r"model\.gguf is missing"):
        subject.Checkpoint(str(tmp_path / "model.gguf"), None, tmp_path)


def test_the_first_layers_experts_stay_on_the_cpu(cache):
    source = RandomModel("tiny", MODEL_SHAPES["tiny"]).for_moekit("int4")
    assert engines.later_layers(source, 1).tolist() == [[False] * 16, [True] * 16]


def test_a_short_text_repeats_in_the_context_but_not_in_the_judged_row():
    case = speed.decode_case(range(6), depth=7, batch=2, tokens=2)
    assert case.context == (2, 0, 1, 2, 0, 1, 2) and case.rows == ((0, 1, 2), (3, 4, 5))


def test_logits_that_are_not_finite_exceed_any_limit():
    assert divergence.exceeds(torch.tensor([0.0, torch.nan]), 1)
    assert not divergence.exceeds(torch.tensor([0.5, 0.5]), 1)


@pytest.mark.slow
def test_a_wrong_result_gets_no_time(tmp_path, cache):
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
    assert worker.call("upper") == "ENGINE"
    time.sleep(0.2)  # Lets it reach its read.
    closing = threading.Thread(target=worker.close, daemon=True)
    closing.start()
    closing.join(60)
    assert not closing.is_alive()


def test_an_engine_that_fails_says_why():
    with pytest.raises(EngineFailed, match="No module named 'absent'"):
        Worker("absent:Engine", {}, {}).call("load")


def test_quality_judges_a_calibrated_folder(tmp_path):
    words = (tiny.tokens(1280, batch=1)[0] % 16 + 4).tolist()
    for name, part in {"calibration": words[:1024], "judged": words[1024:]}.items():
        (tmp_path / name).write_text(" ".join(f"w{word}" for word in part))
    model, text = (
        tiny.without_routing_choices("mixtral", tmp_path / "model"),
        tmp_path / "calibration",
    )
    pack_model(model, tmp_path / "packed", "int4", dense_format="int4", calibration_text=text)
    flags = [f"--model={model}", "--quant_mode=int4", "--tokens=256", "--text=judged"]
    flags += ["--packed=packed", f"--calibration_text={text}", "--plot=kl.png", "--output=r.jsonl"]
    done = support.run_python("-m", "moekit.bench.quality", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    records = map(json.loads, (tmp_path / "r.jsonl").read_text().splitlines())
    kl = {record["settings"]["variant"]: record.get("kl") for record in records}
    assert (
        0
        < kl["int4 calibrated"]
        < min(0.7 * kl["int4"], kl["int4 calibrated, dense int4 calibrated"])
    )
    assert {"Q4_K with importance", "IQ4_XS with importance"} < kl.keys()
    assert (tmp_path / "kl.png").read_bytes().startswith(b"\x89PNG")
