"""A sequence's common prefix is not read again, and the answer is the one without a cache."""

import pytest
import tokenizers
import torch
import transformers

from moekit.golden.compare import assert_close
from moekit.kernels import load_model
from moekit.kernels.models.serving import PrefixCache
from moekit.kernels.models.serving._answer import Answer
from tests.models import tiny

SIX = {"max_new_tokens": 6, "min_new_tokens": 6}


def generate(engine, ids, **options):
    """The sequence and each step's logits."""
    seen = []

    def note(_, scores):
        seen.append(scores[:, 3:].clone())
        return scores

    return engine.generate(ids, logits_processor=[note], **SIX, **options), torch.cat(seen)


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "gpt_oss"])
def test_only_what_differs_is_read(family, tmp_path):
    folder = tiny.copy(family, tmp_path)
    if family == "gpt_oss":
        tiny.edit_config(folder, sliding_window=8)
    model, read = load_model(folder), []
    model.register_forward_pre_hook(
        lambda _, __, named: read.append(named["input_ids"].shape[1]), with_kwargs=True
    )
    cache = PrefixCache(model)

    def check(ids, reused):
        wanted, wanted_logits = generate(model, ids)
        read.clear()
        found, logits = generate(cache, ids)
        assert (cache.reused, read[0]) == (reused, ids.shape[1] - reused)
        assert torch.equal(found, wanted)
        assert_close(logits, wanted_logits, tiny.FLOAT32)
        return found

    first = check(tiny.tokens(40, 1), 0)
    longer = torch.cat([first, tiny.tokens(7, 1, seed=2)], dim=1)
    check(longer, 45)
    check(longer, 52)
    for position in (20, 0):
        longer[0, position] = 3
        check(longer, position)


def test_a_failure_drops_the_cache_and_beams_pass_it_by():
    model, ids = load_model(tiny.published("mixtral")), tiny.tokens(12, 1)
    cache = PrefixCache(model)
    cache.generate(ids, **SIX)
    beams = [engine.generate(ids, num_beams=2, **SIX) for engine in (cache, model)]
    assert torch.equal(*beams) and cache.reused == 0
    with pytest.raises(ZeroDivisionError):
        cache.generate(ids, logits_processor=[lambda *_: 1 / 0], **SIX)
    assert cache.reused == 11
    assert torch.equal(cache.generate(ids, **SIX), model.generate(ids, **SIX))
    assert cache.reused == 0


def test_a_recurrent_state_is_not_reused(tmp_path):
    sizes = {"linear_num_value_heads": 2, "linear_num_key_heads": 2, "head_dim": 32}
    sizes |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    kinds = ["linear_attention", "full_attention"]
    stock = tiny.build("qwen3_next", num_experts=8, layer_types=kinds, **sizes)
    cache, ids = PrefixCache(stock), tiny.tokens(12, 1)
    assert torch.equal(cache.generate(ids, **SIX), cache.generate(ids, **SIX))
    assert cache.reused == 0


@pytest.mark.parametrize(
    ("stops", "wanted"),
    [(["\n"], "ab."), (["b.\nc"], "a"), (["c", "."], "ab"), (["bx", "cx"], "ab.\nc"), (["a"], "")],
)
def test_an_answer_ends_before_its_stop_string_even_inside_a_token(stops, wanted):
    vocabulary = {text: n for n, text in enumerate(["a", "b", "c", ".", "\n", ".\n"])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [(".", "\n")]))
    inner.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    answer = Answer(tokenizer, stops, streamer)
    for token in [2, 0, 1, 5, 2]:  # The first is the prompt.
        answer.put(torch.tensor([token]))
    answer.end()
    assert "".join(streamer) == tokenizer.decode(answer.tokens) == wanted
