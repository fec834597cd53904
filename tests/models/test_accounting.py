"""Every part of an experts module, and every tensor of a checkpoint, is used or named."""

import json
import warnings

import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations import moe
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from moekit.golden.compare import EXACT, assert_close
from moekit.kernels import load_model
from moekit.kernels.models import pack_model
from tests.models import tiny

EXPERTS = "model.layers.1.mlp.experts"


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="moekit"
    )


def assert_both_refuse(folder, message):
    with pytest.raises(ValueError, match=message):
        load_model(folder)
    with pytest.raises(ValueError, match=message):
        stock(folder)(tiny.tokens())


def extend_experts(monkeypatch, change):
    original = MixtralExperts.__init__

    def __init__(self, config):
        original(self, config)
        change(self)

    monkeypatch.setattr(MixtralExperts, "__init__", __init__)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("has_router_input", lambda: True),
        ("scale", lambda: torch.nn.Parameter(torch.ones(8))),
        ("down_proj_bias", lambda: torch.nn.Parameter(torch.ones(8, 128))),
        ("offsets", lambda: torch.nn.Buffer(torch.ones(8), persistent=False)),
        ("norm", lambda: torch.nn.RMSNorm(128, elementwise_affine=False)),
        ("dropout", lambda: torch.nn.Dropout(0.1)),
    ],
)
def test_a_member_from_a_later_transformers_is_named(name, make, monkeypatch):
    folder = tiny.published("mixtral")
    extend_experts(monkeypatch, lambda module: setattr(module, name, make()))
    assert_both_refuse(folder, f"MixtralExperts has what moekit does not run: .*{name}")


def test_a_later_option_of_the_interface_is_named_unless_it_has_its_default(monkeypatch):
    folder, options = tiny.published("mixtral"), {"weighting": "output", "norm": None}
    monkeypatch.setattr(moe, "use_experts_implementation", lambda *, weighting="output": None)
    extend_experts(monkeypatch, lambda module: vars(module).update(options, has_more=False))
    load_model(folder)
    options["weighting"] = "input"
    assert_both_refuse(folder, "weighting='input'")


def test_a_flag_that_only_the_gate_reads_is_left_to_its_probe(monkeypatch):
    def gate(self, x):
        return torch.nn.functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[self.up_is_second]

    folder = tiny.published("mixtral")
    extend_experts(monkeypatch, lambda module: setattr(module, "up_is_second", True))
    monkeypatch.setattr(MixtralExperts, "_apply_gate", gate)
    assert tiny.experts_of(load_model(folder))[0].cpu_layer.activation == "silu"


@pytest.mark.parametrize(
    "step", [lambda y: 1.05 * y, lambda y: y.clamp(-100, 100), lambda y: y + 0.01]
)
def test_a_step_that_nothing_declares_is_found(step, monkeypatch):
    folder, eager = tiny.published("mixtral"), MixtralExperts.forward.__wrapped__
    monkeypatch.setattr(MixtralExperts.forward, "__wrapped__", lambda *call: step(eager(*call)))
    assert_both_refuse(folder, "a step of its forward")


def test_minimax_rotates_only_rotary_dim(tmp_path):
    settings = {"num_local_experts": tiny.EXPERTS, "head_dim": 32}
    reference = tiny.build("minimax_m2", **settings, partial_rotary_factor=0.5)
    config = json.loads((tiny.save(reference, tmp_path) / "config.json").read_text())
    theta = config.pop("rope_parameters")["rope_theta"]
    config.pop("partial_rotary_factor", None)
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"rotary_dim": 16, "rope_theta": theta})
    )
    tiny.assert_matches(load_model(tmp_path, "bf16"), reference, "bf16")
    model = stock(tmp_path)
    if model.model.rotary_emb.inv_freq.shape == (8,):
        assert_close(model(tiny.tokens()).logits, reference(tiny.tokens()).logits, tiny.FLOAT32)
    else:
        with pytest.raises(ValueError, match=r"rotary_dim: upgrade it to 5\.27"):
            model(tiny.tokens())


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        (f"{EXPERTS}.3.up_proj.bias", [64]),
        (f"{EXPERTS}.3.up_proj.weight.lora_A", [4, 128]),
        (f"{EXPERTS}.down_proj_scale", [8]),
        (f"{EXPERTS}.03.up_proj.weight", [64, 128]),  # Expert 3 again.
        ("norm.weight", [128]),  # model.norm.weight again.
    ],
)
def test_a_stray_tensor_is_named_when_loaded_packed_and_reopened(name, shape, tmp_path):
    source = tiny.copy("qwen3_moe", tmp_path / "source")
    tiny.write_tensors(source, {**tiny.read_tensors(source), name: torch.ones(shape)})
    pattern = name.replace(".03.", ".0?3.")
    for call in (load_model, lambda source: pack_model(source, tmp_path / "packed")):
        with pytest.warns(UserWarning, match=f"no place for 1 .* {pattern}$"):
            call(source)
    with pytest.warns(UserWarning, match=f"no place for 1 .* {pattern}$"):
        load_model(tmp_path / "packed")


def test_of_two_layouts_in_one_file_the_unused_one_is_named(tmp_path):
    tensors = tiny.read_tensors(tiny.copy("qwen3_moe", tmp_path))
    tiny.write_tensors(tmp_path, {**tensors, f"{EXPERTS}.down_proj": torch.zeros(8, 128, 64)})
    with pytest.warns(UserWarning, match=r"no place for 8 .*experts\.0\.down_proj\.weight"):
        model = load_model(tmp_path)
    assert not model.get_submodule(EXPERTS).cpu_layer.dequantize(0)[2].any()


def test_a_tensor_that_the_index_does_not_list_is_read(tmp_path):
    tiny.save(tiny.build("qwen3_moe"), tmp_path, max_shard_size="300kB")
    index = json.loads((path := tmp_path / "model.safetensors.index.json").read_text())
    shard = tmp_path / index["weight_map"].pop("model.norm.weight")
    path.write_text(json.dumps(index))
    tensors = safetensors.torch.load(shard.read_bytes())
    safetensors.torch.save_file({**tensors, "model.scale": torch.ones(1)}, shard)
    with pytest.warns(UserWarning, match=r"no place for 1 .* model\.scale"):
        logits = load_model(tmp_path)(tiny.tokens()).logits
    assert_close(logits, load_model(tiny.published("qwen3_moe"))(tiny.tokens()).logits, EXACT)


def test_an_older_layout_is_named_as_that(tmp_path):
    tensors = tiny.read_tensors(tiny.copy("qwen3_moe", tmp_path))
    tiny.write_tensors(tmp_path, {k.replace(".experts.", ".moe.e"): v for k, v in tensors.items()})
    with pytest.raises(ValueError, match=r"is missing, .*mlp\.moe\.e.* older layout"):
        load_model(tmp_path)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_published_layout_gives_no_warning(family):
    folder = tiny.published(family)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        load_model(folder)
