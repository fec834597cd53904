"""`load_model` on unquantised checkpoints, against transformers' eager output."""

import contextlib
import gc
import threading
import weakref
from unittest import mock

import huggingface_hub
import psutil
import pytest
import torch
import transformers

from moekit._machine import trim_heap
from moekit.golden.compare import Tolerance, assert_close
from moekit.golden.cpu_moe import layer_tolerance
from moekit.kernels import CpuPool, load_model
from moekit.kernels.models import load_tokenizer
from tests.checkpoints import formats
from tests.models import tiny

# For a whole matrix. The tiny models' values fit bf16, and the best 16 levels leave 9.7%.
WEIGHT_ERROR = {"bf16": 0, "int8": 0.01, "int4": 0.11}


def each_layer(model, reference, format):
    tiny.assert_matches(model, reference, format, against="dequantized")


def end_to_end(model, reference, format):
    logits = tiny.logits_with_one_routing(model, reference)
    assert_close(*logits, layer_tolerance(format), name="logits")


CHECKS = [each_layer, end_to_end]


def routed(model):
    """The ids that each layer gets."""
    ids = {}
    with contextlib.ExitStack() as hooks:
        for module in tiny.experts_of(model):
            hook = module.register_forward_pre_hook(lambda m, a: ids.update({m: a[1].flatten()}))
            hooks.enter_context(hook)
        model(tiny.tokens())
    return ids


def dropping(module, expert):
    def forward(x, ids, weights):
        return type(module).forward(module, x, ids.masked_fill(ids == expert, -1), weights)

    return mock.patch.object(module, "forward", forward)


@pytest.mark.parametrize("format", ["bf16", "int8", "int4"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_published_layout_matches_eager(family, format):
    model = load_model(tiny.published(family), format=format)
    assert tiny.formats_of(model) == {format}
    assert type(model).__module__.startswith("transformers.models.")
    reference = tiny.eager(tiny.published(family))
    assert tiny.take_expert_weights(reference, model) <= WEIGHT_ERROR[format]
    for check in CHECKS:
        check(model, reference, format)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_those_checks_fail_when_any_one_expert_is_dropped(format, check):
    model, reference = load_model(folder := tiny.published("mixtral"), format), tiny.eager(folder)
    tiny.take_expert_weights(reference, model)
    used = [(module, expert) for module, ids in routed(model).items() for expert in ids.unique()]
    assert len(used) > tiny.EXPERTS
    for module, expert in used:
        with dropping(module, expert), pytest.raises(AssertionError, match=r"expert output|logits"):
            check(model, reference, format)


def test_the_divergence_of_int4_is_limited():
    model, reference = load_model(folder := tiny.published("mixtral"), "int4"), tiny.eager(folder)

    def divergence():
        logits = tiny.logits_with_one_routing(model, reference, 128)
        ours, theirs = (values.flatten(0, 1).log_softmax(1) for values in logits)
        return torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)

    limit = 0.011  # It is 0.0088.
    assert divergence() < limit
    for module in tiny.experts_of(model):
        with dropping(module, routed(model)[module].mode().values):
            assert divergence() > limit


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "deepseek_v3"])
def test_shards_and_fused_experts_give_the_same_model(family, fused, tmp_path):
    tiny.save(tiny.build(family), tmp_path, max_shard_size="100kB", save_original_format=not fused)
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    wanted = load_model(tiny.published(family))(tiny.tokens()).logits
    assert torch.equal(load_model(tmp_path)(tiny.tokens()).logits, wanted)


@pytest.mark.parametrize(
    ("name", "activation"), [("gelu", "gelu"), ("gelu_new", "gelu_tanh"), ("swish", "silu")]
)
def test_activations(name, activation, tmp_path):
    reference = tiny.build("qwen3_moe", hidden_act=name)
    model = load_model(tiny.save(reference, tmp_path), format="bf16")
    assert {module.cpu_layer.activation for module in tiny.experts_of(model)} == {activation}
    tiny.assert_matches(model, reference, "bf16")


def test_generate_and_pipeline(tmp_path):
    model = load_model(tiny.without_routing_choices("mixtral", tmp_path), format="bf16")
    options = {"max_new_tokens": 8, "do_sample": False}
    generated = model.generate(torch.tensor([[5, 6, 7]]), **options)
    tiny.assert_greedy(generated, 3, tiny.eager(tmp_path))
    pipeline = transformers.pipeline(
        "text-generation", model=model, tokenizer=str(tmp_path), device="cpu"
    )
    (result,) = pipeline("w5 w6 w7", return_tensors=True, **options)
    assert result["generated_token_ids"] == generated[0].tolist()


def test_generation_settings_come_along(tmp_path):
    transformers.GenerationConfig(eos_token_id=[5, 9]).save_pretrained(tiny.copy("olmoe", tmp_path))
    assert load_model(tmp_path).generation_config.eos_token_id == [5, 9]


@pytest.mark.parametrize("dtype", [torch.bfloat16, "float16", "auto"])
def test_half_precision(dtype):
    model = load_model(tiny.published("deepseek_v3"), dtype=dtype)
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.published("deepseek_v3"), dtype=dtype
    ).state_dict()
    for name, tensor in model.state_dict().items():
        assert tensor.dtype == stock[name].dtype and torch.equal(tensor, stock[name])
    assert model(tiny.tokens()).logits.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_without_a_configured_dtype_auto_is_the_weights(dtype, tmp_path):
    tensors = tiny.read_tensors(tiny.copy("gpt_oss", tmp_path))
    tiny.write_tensors(tmp_path, {name: tensor.to(dtype) for name, tensor in tensors.items()})
    tiny.edit_config(tmp_path, dtype=None)
    assert load_model(tmp_path, dtype="auto").dtype == dtype


def test_kimi_k2_is_read_as_deepseek_v3(tmp_path):
    remote_code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    tiny.edit_config(tiny.copy("deepseek_v3", tmp_path), model_type="kimi_k2", auto_map=remote_code)
    tiny.assert_matches(load_model(tmp_path), tiny.build("deepseek_v3"), "int8")


def test_a_name_is_found_in_the_hub_cache(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    tiny.copy("olmoe", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "stable").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert load_model("someone/tiny", revision="stable").name_or_path == "someone/tiny"
    with pytest.raises(ValueError, match="someone/absent is not a folder, and cannot be fetched"):
        load_model("someone/absent")


def test_the_result_does_not_depend_on_the_pool():
    folder, ids = tiny.published("olmoe"), tiny.tokens(8)
    model = load_model(folder, pool=(pool := CpuPool(3)))
    assert all(module.cpu_layer.pool is pool for module in tiny.experts_of(model))
    assert torch.equal(model(ids).logits, load_model(folder, pool=CpuPool(1))(ids).logits)


def test_compiles_as_one_graph():
    model, ids = load_model(tiny.published("granitemoe")), tiny.tokens(4)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(compiled(ids).logits, model(ids).logits, Tolerance(1e-5, 4e-5))


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_fails_rather_than_skipping_the_experts(compiled):
    model, ids = load_model(tiny.published("mixtral")).requires_grad_(True), tiny.tokens()
    if compiled:
        model = torch.compile(model, backend="eager", fullgraph=True)
    loss = model(ids, labels=ids).loss
    with pytest.raises(RuntimeError, match="no gradients"):
        loss.backward()


def test_a_deleted_model_frees_its_experts():
    model = load_model(tiny.published("mixtral"))
    layer = weakref.ref(tiny.experts_of(model)[0].cpu_layer)
    del model
    gc.collect()
    assert layer() is None


def test_peak_memory_is_the_final_size_plus_less_than_a_layer(tmp_path):
    experts, width, layers = 32, 1024, 4
    tiny.copy("mixtral", tmp_path)
    tensors = tiny.read_tensors(
        tiny.save(tiny.build("mixtral", num_hidden_layers=layers), tmp_path)
    )
    tensors = {name: tensor for name, tensor in tensors.items() if "moe" not in name}
    for prefix in (f"model.layers.{layer}.mlp" for layer in range(layers)):
        tensors[f"{prefix}.gate.weight"] = torch.ones(experts, 128)
        tensors[f"{prefix}.experts.gate_up_proj"] = torch.ones(experts, 2 * width, 128).bfloat16()
        tensors[f"{prefix}.experts.down_proj"] = torch.ones(experts, 128, width).bfloat16()
    tiny.write_tensors(tmp_path, tensors)
    tiny.edit_config(tmp_path, num_local_experts=experts, intermediate_size=width)
    del tensors
    load_model(tiny.published("mixtral"))
    gc.collect()
    trim_heap()  # Or the load would reuse pages that are counted already.

    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample():
        while not done.wait(0.001):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        model = load_model(tmp_path, format="int8")
    finally:
        done.set()
        sampler.join()
    packed = sum(module.cpu_layer.nbytes for module in tiny.experts_of(model))
    bf16_layer = experts * 3 * width * 128 * 2
    assert packed / 2 < max(samples) - samples[0] < packed + bf16_layer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int3"}, "format must be one of bf16, int8, int4"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"device": "meta"}, "device must be"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "torch sees"),
        ({"gpu_experts": 2}, 'needs device="cuda"'),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        load_model(tiny.published("mixtral"), **options)


def test_a_folder_of_gguf_files_asks_for_one(tmp_path):
    (tmp_path / "model.gguf").touch()
    with pytest.raises(ValueError, match="give the file's name as gguf_file"):
        load_model(tmp_path)


def test_other_programs_files_beside_a_gguf_are_passed_over(tmp_path):
    formats.gguf_file("mixtral", path := tmp_path / "model.gguf")
    (tmp_path / "config.json").write_text('{"theme": "dark", "port": 80}')
    (tmp_path / "tokenizer.py").touch()
    # This file has no metadata, so each error shows that it was the one consulted.
    with pytest.raises(ValueError, match=r"model\.gguf .* lacks block_count"):
        load_model(path)
    with pytest.raises(ValueError, match=r"model\.gguf holds no tokenizer"):
        load_tokenizer(path)
