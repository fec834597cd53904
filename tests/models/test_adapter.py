"""`adapter=`, against peft's own merge."""

import json

import pytest
import safetensors.torch
import torch

from moekit.kernels import load_model
from moekit.kernels.models import pack_model
from tests import support
from tests.models import tiny

peft = pytest.importorskip("peft")

EXPERTS = {"target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}
ATTENTION = {"target_modules": ["q_proj", "o_proj"]}


def merged(family, folder, **settings):
    """Saves a float32 checkpoint and a random adapter for it, and returns peft's merge of them."""
    model = tiny.build(family)
    model.save_pretrained(folder / "base")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    generator = torch.Generator().manual_seed(2)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1, generator=generator)
    model.save_pretrained(folder / "lora", save_embedding_layers=False)
    return model.merge_and_unload().requires_grad_(False).eval()


def load(folder, **options):
    return load_model(folder / "base", "bf16", adapter=folder / "lora", **options)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", ATTENTION | EXPERTS),  # Stored expert by expert.
        ("granitemoe", ATTENTION | EXPERTS | {"use_rslora": True}),  # Stored fused.
        ("gpt_oss", ATTENTION | EXPERTS),  # Transposed, interleaved and square.
        ("mixtral", {"target_modules": "all-linear"}),
        ("olmoe", {"target_parameters": ["experts.gate_up_proj", "mlp.gate.weight"]}),
        ("olmoe", {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
        (
            "deepseek_v3",
            EXPERTS
            | {"target_modules": ["kv_b_proj", "o_proj"], "rank_pattern": {"o_proj": 2}}
            | {"alpha_pattern": {"experts.down_proj": 12, "kv_b_proj": 1}},
        ),
    ],
)
def test_the_merge_is_pefts(family, settings, tmp_path):
    reference = merged(family, tmp_path, **settings)
    assert not torch.allclose(
        reference(tiny.tokens()).logits, tiny.build(family)(tiny.tokens()).logits, atol=0.01
    )
    tiny.assert_matches(load(tmp_path), reference, "bf16")


@pytest.mark.parametrize("fused", [False, True])
def test_an_adapter_for_single_experts(fused, tmp_path):
    reference, tensors = tiny.build("mixtral"), {}
    reference.save_pretrained(tmp_path / "base", save_original_format=not fused)
    experts, generator = reference.model.layers[1].mlp.experts, torch.Generator().manual_seed(2)
    for expert in range(tiny.EXPERTS):
        gate, up = experts.gate_up_proj[expert].chunk(2)
        for name, weight in {"w1": gate, "w3": up, "w2": experts.down_proj[expert]}.items():
            a, b = (torch.randn(3, size, generator=generator) / 10 for size in weight.shape[::-1])
            key = f"base_model.model.model.layers.1.block_sparse_moe.experts.{expert}.{name}"
            tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b.T.contiguous()}
            weight += 2 * b.T @ a
    peft.LoraConfig(r=3, lora_alpha=6).save_pretrained(tmp_path / "lora")
    safetensors.torch.save_file(tensors, tmp_path / "lora" / "adapter_model.safetensors")
    tiny.assert_matches(load(tmp_path), reference, "bf16")


def test_pack_merges_before_quantising(tmp_path):
    merged("qwen3_moe", tmp_path, **ATTENTION, **EXPERTS)
    base, lora, packed = (tmp_path / name for name in ("base", "lora", "packed"))
    result = support.run_python("-m", "moekit.tools.pack", base, packed, f"--adapter={lora}")
    assert result.returncode == 0, result.stderr
    wanted = load_model(base, adapter=lora)(tiny.tokens()).logits
    assert torch.equal(load_model(packed)(tiny.tokens()).logits, wanted)
    with pytest.raises(ValueError, match="is packed, and an adapter must be merged before"):
        load_model(packed, adapter=lora)


def test_what_is_not_applied_is_refused_by_name(tmp_path):
    merged("granitemoe", tmp_path, **ATTENTION)
    config, path = (
        tmp_path / "lora" / f"adapter_{n}" for n in ("config.json", "model.safetensors")
    )
    settings, tensors = json.loads(config.read_text()), safetensors.torch.load(path.read_bytes())
    changes = {"use_dora": True, "init_lora_weights": "pissa", "peft_type": "IA3", "future": 1}
    for key, value in changes.items():
        config.write_text(json.dumps(settings | {key: value}))
        with pytest.raises(ValueError, match=f"adapter_config.json: .*{key}"):
            load(tmp_path)
    config.write_text(json.dumps(settings))

    def pair(module, rows=128, value=0.0):
        a, b = torch.full((4, 128), value), torch.zeros(rows, 4)
        return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}

    for extra, problem in [
        ({"score.weight": torch.zeros(2, 128)}, "score.weight adapts"),
        ({"x.lora_B.weight": torch.zeros(2, 4)}, "has no x.lora_A.weight"),
        (pair("model.layers.7.self_attn.q_proj"), "layers.7.self_attn.q_proj.lora_A.weight adapts"),
        (pair("model.layers.0.self_attn.k_proj"), "k_proj.lora_A.weight .* do not fit"),
        (pair("model.layers.0.self_attn.k_proj", 64, torch.nan), "lora_A.weight holds NaN"),
        (pair("lm_head", tiny.VOCABULARY), "lm_head.weight, which is tied"),
    ]:
        safetensors.torch.save_file(tensors | extra, path)
        with pytest.raises(ValueError, match=problem):
            pack_model(tmp_path / "base", tmp_path / "packed", adapter=tmp_path / "lora")
