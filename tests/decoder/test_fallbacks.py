"""What is unknown, hooked, adapted or edited runs in transformers, and the rest stays native."""

import copy
import sys

import peft
import pytest
import torch

from moekit.kernels.models.native import _probe, _wiring
from tests.decoder import families
from tests.decoder.families import assert_same, step
from tests.models import tiny

IDS = tiny.tokens(9)


def pair(name):
    return families.load(name), copy.deepcopy(families.eager(name))


def logits_with_a_cache(model):
    first = step(model, IDS[:, :8])
    return torch.cat([first.logits, step(model, IDS[:, 8:], first).logits], dim=1)


@pytest.mark.parametrize(("name", "jobs"), [("qwen3_moe", 1), ("qwen3_next", 3)])
def test_the_tokenizer_that_generate_passes_on_changes_nothing(name, jobs, monkeypatch):
    model, runs = families.shared(name), families.count_blocks(monkeypatch)
    assert model(IDS, tokenizer=object()).logits.equal(model(IDS).logits)
    assert len(runs) == 2 * jobs


def test_linear_attention_runs_in_transformers(monkeypatch):
    model, runs = families.shared("qwen3_next"), families.count_blocks(monkeypatch)
    assert_same(logits_with_a_cache(model), families.eager("qwen3_next")(IDS).logits)
    assert len(runs) == 2 * 3
    linear, full = model.model.layers
    assert "in transformers" in repr(linear.linear_attn)
    assert "native" in full.self_attn.extra_repr() and "native" in linear.mlp.extra_repr()


@pytest.mark.parametrize(
    ("path", "native_parts"),
    [
        ("model.layers.0.self_attn.k_proj", 3),
        ("model.layers.0.self_attn.q_norm", 3),
        ("model.layers.1.mlp.experts", 3),
        ("model.layers.1.mlp", 3),
        ("model.layers.1.input_layernorm", 4),
        ("model.layers.0", 4),
        ("lm_head", 1),
    ],
)
def test_a_hook_is_called_and_its_removal_restores_the_step(path, native_parts, monkeypatch):
    model, reference = families.shared("qwen3_moe"), families.eager("qwen3_moe")
    runs = families.count_blocks(monkeypatch)
    with (
        model.get_submodule(path).register_forward_hook(lambda _, __, y: y * 1.5),
        reference.get_submodule(path).register_forward_hook(lambda _, __, y: y * 1.5),
    ):
        assert_same(logits_with_a_cache(model), reference(IDS).logits)
        assert len(runs) == 2 * native_parts and "hooked" in repr(model)
    runs.clear()
    assert_same(model(IDS).logits, reference(IDS).logits)
    assert len(runs) == 1


def replace_forward(model):
    module = model.model.layers[0].self_attn.o_proj
    stock = module.forward
    module.forward = lambda x: stock(x).relu()


def swap_data(model):
    weight = model.model.layers[1].post_attention_layernorm.weight
    weight.data = weight.data.flip(0)


def swap_parameter(model):
    router = model.model.layers[0].block_sparse_moe.router
    router.weight = torch.nn.Parameter(router.weight.roll(1, 0), requires_grad=False)


def swap_module(model):
    model.model.layers[1].input_layernorm = torch.nn.LayerNorm(128).requires_grad_(False).eval()


def swap_class(model):
    norm = model.model.layers[0].input_layernorm
    norm.__class__ = type("Negated", (type(norm),), {"forward": lambda self, x: -x})


EDITS = {
    "class": swap_class,
    "values": lambda model: model.model.layers[0].self_attn.q_proj.weight.data.mul_(2),
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.5),
    "top_k": lambda model: setattr(model.model.layers[1].block_sparse_moe.router, "top_k", 3),
    "multiplier": lambda model: setattr(model.model.layers[1], "residual_multiplier", 2.0),
    "config": lambda model: setattr(model.config, "logits_scaling", 2.0),
    "fewer_layers": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "removed_layer": lambda model: model.model.layers.pop(1),
    "frequencies": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "forward": replace_forward,
    "data": swap_data,
    "parameter": swap_parameter,
    "module": swap_module,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_after_loading_takes_effect(edit):
    model, reference = pair("granitemoe")
    before = model(IDS).logits
    EDITS[edit](model)
    EDITS[edit](reference)
    assert not torch.allclose(reference(IDS).logits, before, atol=1e-3)
    assert_same(logits_with_a_cache(model), reference(IDS).logits)


def test_code_that_is_patched_after_loading_takes_effect(monkeypatch):
    model, reference = families.shared("olmoe"), families.eager("olmoe")
    file = sys.modules[type(model).__module__]
    with monkeypatch.context() as patch:
        patch.setattr(file, "rotate_half", lambda x: x.flip(-1))
        assert_same(model(IDS).logits, reference(IDS).logits)
        assert "computes something that the native step does not" in repr(model)
    with monkeypatch.context() as patch:
        patch.setattr(file.OlmoeRMSNorm, "forward", lambda self, x: x.tanh())
        assert_same(model(IDS).logits, reference(IDS).logits)
        assert "forward of OlmoeRMSNorm was replaced" in repr(model)
    assert "the head joins" in repr(model)


def test_a_peft_adapter_on_attention(monkeypatch):
    def adapted(model):
        torch.manual_seed(0)
        settings = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, settings).requires_grad_(False).eval()

    model, reference = map(adapted, pair("olmoe"))
    peft.set_peft_model_state_dict(reference, peft.get_peft_model_state_dict(model))
    assert "it has an adapter" in repr(model)
    runs = families.count_blocks(monkeypatch)
    assert_same(logits_with_a_cache(model), reference(IDS).logits)
    assert len(runs) == 2 * 2


def test_inner_values_are_returned_on_request_and_cost_nothing_afterwards(monkeypatch):
    model, reference = families.load("gpt_oss"), families.eager("gpt_oss")
    for name in ("hidden_states", "attentions", "router_logits"):
        ours, theirs = (m(IDS, **{f"output_{name}": True})[name] for m in (model, reference))
        assert len(ours) >= 2
        for values, wanted in zip(ours, theirs, strict=True):
            assert_same(values, wanted)
    model(IDS)
    runs = families.count_blocks(monkeypatch)
    model(IDS)
    assert runs == [(4, IDS.numel())]


@pytest.mark.parametrize(
    "options",
    [
        {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]] * 2), "use_cache": False},
        {"attention_mask": torch.zeros(2, 1, 9, 9)},
        {
            "attention_mask": torch.randn(9, 9, generator=torch.Generator().manual_seed(0))[
                None, None
            ]
        },
        {"logits_to_keep": torch.tensor([1, 5])},
        {"labels": IDS},
    ],
    ids=["packed", "bidirectional", "biased", "chosen_logits", "labels"],
)
def test_unusual_calls(options):
    ours, theirs = (m(IDS, **options) for m in (families.shared("olmoe"), families.eager("olmoe")))
    assert ours.keys() == theirs.keys()
    assert_same(ours.logits, theirs.logits)


def test_the_base_model_embeddings_and_tuples():
    model, reference = families.shared("granitemoe"), families.eager("granitemoe")
    x = reference.model.embed_tokens(IDS)
    kept = x.clone()
    ours, theirs = (m.model(inputs_embeds=x, return_dict=False) for m in (model, reference))
    assert type(ours) is tuple and len(ours) == len(theirs) and torch.equal(x, kept)
    assert_same(ours[0], theirs[0])


def test_a_gradient_is_never_skipped():
    model = families.shared("olmoe")
    x = model.model.embed_tokens(IDS).requires_grad_()
    with pytest.raises(RuntimeError, match="no gradient"):
        model(inputs_embeds=x).logits.sum().backward()


def test_generate_does_not_repeat_the_checks(monkeypatch):
    model = families.shared("mixtral")
    model(IDS)
    monkeypatch.setattr(_probe, "random_tokens", lambda *_: pytest.fail("a part was checked again"))
    model.generate(IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=2)
    assert "the head joins" in repr(model)


def test_frequencies_that_change_with_the_length_need_no_new_check(monkeypatch):
    model, reference = pair("olmoe/dynamic")
    monkeypatch.setattr(_wiring, "check_layers", lambda *_: pytest.fail("it was checked again"))
    ids, ours, theirs = tiny.tokens(20), None, None
    for span in (slice(18), slice(18, 19), slice(19, 20)):
        ours, theirs = step(model, ids[:, span], ours), step(reference, ids[:, span], theirs)
        assert_same(ours.logits, theirs.logits)
