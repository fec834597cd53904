"""What people do with any transformers model works on a loaded one, or is refused by name."""

import pickle

import peft
import pytest
import torch

from moekit.golden.compare import assert_close
from moekit.kernels import load_model
from tests.models import tiny

DENSE = pytest.mark.parametrize("dense_format", [None, "int8"])
HEADS = pytest.mark.parametrize("family", ["mixtral", "granitemoe"], ids=["untied", "tied"])


def pair(family, **options):
    return load_model(tiny.published(family), "bf16", **options), tiny.eager(tiny.published(family))


@DENSE
def test_save_pretrained_refuses_at_every_level(dense_format, tmp_path):
    model = load_model(tiny.published("mixtral"), dense_format=dense_format)
    for part in (model, model.model):
        with pytest.raises(NotImplementedError, match="moekit pack"):
            part.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@DENSE
@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "gpt_oss"])
def test_packed_weights_count(family, dense_format):
    model, reference = pair(family, dense_format=dense_format)
    assert model.num_parameters() == reference.num_parameters()
    assert model.model.num_parameters(exclude_embeddings=True) == reference.model.num_parameters(
        exclude_embeddings=True
    )
    assert model.num_parameters(only_trainable=True) == 0
    experts = sum(module.cpu_layer.nbytes for module in tiny.experts_of(model))
    packed = [module.matrix for module in model.modules() if hasattr(module, "_matrix")]
    least = experts + sum(parameter.nbytes for parameter in model.parameters())
    least += sum(matrix.to_bytes().nbytes for matrix in packed)
    assert least <= model.get_memory_footprint() < 1.1 * least


@DENSE
@HEADS
@pytest.mark.parametrize("size", [tiny.VOCABULARY - 6, tiny.VOCABULARY + 5])
def test_resizing_the_vocabulary_keeps_the_old_logits(size, family, dense_format):
    model = load_model(tiny.published(family), dense_format=dense_format)
    ids, kept = tiny.tokens() % 80, min(size, tiny.VOCABULARY)
    before = model(ids).logits
    model.resize_token_embeddings(size)
    after = model(ids).logits
    assert after.shape[-1] == size
    tolerance = tiny.layer_tolerance("int8") if dense_format else tiny.FLOAT32
    assert_close(after[..., :kept], before[..., :kept], tolerance)


def nudged(reference):
    """Float32 values that bf16 cannot hold, for all but the experts."""
    for name, parameter in reference.named_parameters():
        if ".experts." not in name:
            parameter.mul_(1 + 2**-10)
    return {name: t for name, t in reference.state_dict().items() if ".experts." not in name}


@HEADS
def test_a_state_dict_of_float32_values_is_kept(family):
    model, reference = pair(family)
    model.load_state_dict(reference.state_dict(), strict=False)
    assert model.lm_head.matrix.dtype == torch.bfloat16  # These values fit.
    model.load_state_dict(state := nudged(reference))
    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())
    tiny.assert_matches(model, reference, "bf16")


EDITS = {
    "method": lambda weight: weight.mul_(1.001),
    "data": lambda weight: weight.data.mul_(1.001),
    "item": lambda weight: weight.__setitem__(5, 0.123),
    "operator": lambda weight: weight.__iadd__(1e-3),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_a_weight_is_not_rounded(edit):
    model, reference = pair("mixtral")
    before = model(tiny.tokens()).logits
    for head in (model.lm_head, reference.lm_head):
        EDITS[edit](head.weight)
    assert torch.equal(model.lm_head.weight, reference.lm_head.weight)
    assert not torch.equal(model(tiny.tokens()).logits, before)


@pytest.mark.parametrize("value", [0.5, 0.123])
@pytest.mark.parametrize("part", ["get_input_embeddings", "get_output_embeddings"])
def test_a_tied_embedding_stays_tied(part, value):
    model, ids = load_model(tiny.published("granitemoe")), tiny.tokens()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.matrix.dtype == torch.bfloat16
    model(ids)
    getattr(model, part)().weight.data[3] = value
    wanted = model.model(ids).last_hidden_state.sum(-1) * value / model.config.logits_scaling
    assert_close(model(ids).logits[..., 3], wanted, tiny.FLOAT32)


@DENSE
def test_pickling_names_the_way_to_store_a_model(dense_format):
    with pytest.raises(TypeError, match="moekit pack"):
        pickle.dumps(load_model(tiny.published("mixtral"), dense_format=dense_format))


def test_a_state_dict_is_packed_again_for_a_packed_layer():
    model = load_model(tiny.published("mixtral"), dense_format="int8")
    values = torch.randn(model.lm_head.weight.shape, generator=torch.Generator().manual_seed(0))
    assert not model.load_state_dict({"lm_head.weight": values}, strict=False).unexpected_keys
    assert_close(model.lm_head.weight.clone(), values, tiny.layer_tolerance("int8"))
    with pytest.raises(RuntimeError, match=r"lm_head\.weight has shape"):
        model.load_state_dict({"lm_head.weight": values[1:]}, strict=False)


def adapter(family, folder, **targets):
    """Saves a LoRA adapter, and returns the eager model with it merged in."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, init_lora_weights=False, **targets)
    tuned = peft.get_peft_model(tiny.eager(tiny.published(family)), config)
    tuned.save_pretrained(folder)
    return tuned.merge_and_unload().requires_grad_(False)


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]},
        {"target_modules": [], "target_parameters": ["gate_up_proj"]},
        {"target_modules": ["q_proj", "gate_proj", "up_proj"]},  # As before transformers 5.
    ],
)
def test_an_adapter_on_the_experts_names_the_way_that_works(targets, tmp_path):
    adapter("qwen3_moe", tmp_path, **targets)
    for apply in (
        lambda model: peft.PeftModel.from_pretrained(model, tmp_path),
        lambda model: model.load_adapter(str(tmp_path)),
        lambda model: peft.get_peft_model(model, peft.LoraConfig(**targets)),
    ):
        with pytest.raises((AttributeError, ValueError), match=r"load_model\(adapter="):
            apply(load_model(tiny.published("qwen3_moe")))


def test_an_adapters_expert_tensors_are_never_left_over():
    state = {"model.layers.0.mlp.experts.3.w1.lora_A.default.weight": torch.ones(4, 128)}
    with pytest.raises(ValueError, match=r"load_model\(adapter="):
        load_model(tiny.published("mixtral")).load_state_dict(state, strict=False)


@pytest.mark.parametrize("way", ["peft", "merged", "load_adapter"])
def test_an_adapter_on_the_other_layers_applies(way, tmp_path):
    reference = adapter("qwen3_moe", tmp_path, target_modules=["q_proj", "v_proj"])
    model = load_model(tiny.published("qwen3_moe"), "bf16")
    if way == "load_adapter":
        model.load_adapter(str(tmp_path))
    else:
        model = peft.PeftModel.from_pretrained(model, tmp_path)
    tiny.assert_matches(model.merge_and_unload() if way == "merged" else model, reference, "bf16")
