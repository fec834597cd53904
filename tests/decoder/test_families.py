"""Every family's native logits against transformers' eager ones."""

import copy

import pytest
import torch

from moekit.golden.compare import Tolerance, assert_close
from moekit.kernels.decoder import _step
from tests.decoder import families
from tests.decoder.families import assert_same, step
from tests.models import tiny

each_family = pytest.mark.parametrize("name", families.VARIANTS)


@each_family
def test_a_prompt_and_its_next_tokens_are_one_job_each(name, monkeypatch):
    model, ids = families.shared(name), tiny.tokens(40)
    wanted, runs = families.eager(name)(ids).logits, families.count_blocks(monkeypatch)
    output = None
    # Before, at and past the edge of the window; one token and several.
    for begin, end in [(0, 4), (4, 5), (5, 6), (6, 7), (7, 8), (8, 38), (38, 39), (39, 40)]:
        output = step(model, ids[:, begin:end], output)
        assert_same(output.logits, wanted[:, begin:end])
        assert runs.pop() == (2 * len(model.model.layers), 2 * (end - begin)) and not runs
    assert "the head joins" in repr(model) and "in transformers" not in repr(model)


@each_family
@pytest.mark.parametrize("is_hooked", [False, True])
def test_padding_is_neither_seen_nor_computed(name, is_hooked, monkeypatch):
    model, (ids, mask) = families.shared(name), families.padded()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    wanted = families.eager(name)(ids, attention_mask=mask, position_ids=positions).logits
    runs, output = families.count_blocks(monkeypatch), None
    with model.model.norm.register_forward_hook(lambda *_: None) as hook:
        if not is_hooked:
            hook.remove()
        for begin, end in [(0, 12), (12, 13), (13, 14)]:
            places = {"attention_mask": mask[:, :end], "position_ids": positions[:, begin:end]}
            output, real = step(model, ids[:, begin:end], output, **places), mask[:, begin:end] == 1
            assert_same(output.logits[real], wanted[:, begin:end][real])
            assert output.logits.isfinite().all()
            assert len(runs) == (2 * len(model.model.layers) if is_hooked else 1)
            assert {tokens for _, tokens in runs} == {real.sum().item()}
            runs.clear()


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("kept", [0, 1, 150])
def test_a_long_prompt_goes_in_chunks(name, kept, monkeypatch):
    monkeypatch.setattr(_step, "_CHUNK_TOKENS", (64, 64))
    model, ids = families.load(name), tiny.tokens(301)
    wanted = families.eager(name)(ids).logits
    output = step(model, ids[:, :300], logits_to_keep=kept)
    assert_same(output.logits, wanted[:, :300][:, -kept:])
    assert_same(step(model, ids[:, 300:], output).logits, wanted[:, 300:])


@each_family
@pytest.mark.parametrize(
    "search", [{}, {"num_beams": 3, "num_return_sequences": 2}], ids=["greedy", "beams"]
)
def test_generate(name, search, monkeypatch):
    model, (ids, mask) = families.shared(name), families.padded(8)
    options = {"attention_mask": mask, "max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    wanted, runs = (
        families.eager(name).generate(ids, **options, **search),
        families.count_blocks(monkeypatch),
    )
    assert torch.equal(model.generate(ids, **options, **search), wanted)
    assert len(runs) == 6


@pytest.mark.parametrize("name", ["granitemoe", "gpt_oss"])
@pytest.mark.parametrize(
    "options",
    [{"prompt_lookup_num_tokens": 3}, {"cache_implementation": "static"}, {"use_cache": False}],
)
def test_other_ways_to_generate(name, options):
    ids = tiny.tokens(4, 1).repeat(1, 3)
    plain = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 10, "do_sample": False}
    wanted = families.eager(name).generate(ids, **plain)
    assert torch.equal(families.shared(name).generate(ids, **plain, **options), wanted)


@pytest.mark.parametrize("name", ["mixtral", "olmoe", "deepseek_v3"])
def test_the_cache_passes_between_native_and_stock_models(name):
    models, ids = (families.shared(name), families.eager(name)), tiny.tokens(20)
    wanted, output = models[1](ids).logits, None
    for turn in range(5):
        span = slice(4 * turn, 4 * turn + 4)
        output = step(models[turn % 2], ids[:, span], copy.deepcopy(output))
        assert_same(output.logits, wanted[:, span])


def test_an_edit_to_the_cache_is_seen():
    def edited(model):
        output = step(model, tiny.tokens(5))
        families.cache_of(output).layers[1].values[:, :, 2] = 3
        families.cache_of(output).crop(-1)
        return step(model, tiny.tokens(2), output).logits

    assert_same(edited(families.shared("olmoe")), edited(families.eager("olmoe")))


@pytest.mark.parametrize("name", ["qwen2_moe", "gpt_oss", "deepseek_v3"])
def test_quantised_layers_give_the_same_bits_on_any_pool(name):
    def logits(threads):
        model = families.load(name, threads, format="int4", dense_format="int8")
        assert "the head joins" in repr(model)
        output = step(model, tiny.tokens(30))
        return torch.cat([output.logits, step(model, tiny.tokens(1), output).logits], dim=1)

    assert torch.equal(logits(1), logits(7))


@each_family
def test_int8_throughout_with_a_16_bit_cache(name, tmp_path):
    # Every token takes every expert, so no rounding can flip a choice.
    settings = {**families.VARIANTS[name], "num_experts_per_tok": tiny.EXPERTS}
    if "topk_group" in tiny.FAMILIES.get(family := name.partition("/")[0], {}):
        settings["topk_group"] = 2
    reference, ids = tiny.build(family, **settings), tiny.tokens(12)
    model = families.load_model(tiny.save(reference, tmp_path), "int8", dense_format="int8")
    first = step(model, ids[:, :11])
    assert families.cache_of(first).layers[0].paged.dtype is torch.float16
    logits = torch.cat([first.logits, step(model, ids[:, 11:], first).logits], dim=1)
    # Each product is off by about 1.2%, and some twenty of them add up as the root of their number.
    assert_close(logits, reference(ids).logits, Tolerance(row=0.1, element=0.4))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_model(dtype):
    model, ids = families.load("granitemoe", dtype=dtype), tiny.tokens(6)
    logits = model(ids).logits
    assert logits.dtype is dtype and "the head joins" in repr(model)
    assert_close(logits.float(), families.eager("granitemoe")(ids).logits, Tolerance(0.02, 0.08))


def test_values_beyond_float16_move_the_cache_to_bfloat16(tmp_path):
    reference, ids = tiny.build("mixtral", num_experts_per_tok=tiny.EXPERTS), tiny.tokens(6)
    attention = reference.model.layers[1].self_attn
    attention.v_proj.weight *= 2**17
    attention.o_proj.weight /= 2**17
    model = families.load_model(tiny.save(reference, tmp_path), "int8", dense_format="int8")
    first = step(model, ids[:, :5])
    logits = torch.cat([first.logits, step(model, ids[:, 5:], first).logits], dim=1)
    assert families.cache_of(first).layers[1].paged.dtype is torch.bfloat16
    assert_close(logits, reference(ids).logits, Tolerance(row=0.1, element=0.4))
