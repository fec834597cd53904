"""Steps that start before `generate` asks for them, and graphs of prompts."""

import copy

import pytest
import torch

from moekit.kernels.models import offload
from moekit.kernels.models.graph import _graph, _prompts
from tests.decoder import families
from tests.decoder.families import assert_same, step
from tests.graph import harness
from tests.graph.test_generate import assert_same_run, generate
from tests.models import tiny

pytestmark = pytest.mark.filterwarnings("error:decoding without")
IDS = tiny.tokens(6, 1)


class Streamer:
    def __init__(self, put):
        self.put, self.end = put, lambda: None


def test_the_next_step_has_started_when_a_token_is_streamed(device, counts):
    model, started = harness.shared("qwen3_moe", device), []
    generate(model, IDS, tokens=5, streamer=Streamer(lambda _: started.append(counts.replays)))
    assert started == [0, 0, 2, 3, 4, 4] and counts.replays == 4


@pytest.mark.parametrize("name", ["input_ids", "position_ids", "attention_mask"])
def test_a_step_is_run_again_if_its_inputs_differ(name, device, counts):
    step_size = 1 if name == "attention_mask" else 5

    def change(module, arguments, options):
        if options["input_ids"].shape[1] == 1:
            options[name] = options[name].clone()
            options[name][0, 0] = options["position_ids"][0, 0] % 2 * step_size

    (ids, mask), runs = families.padded(6), []
    for model in (harness.shared("qwen3_moe", device), families.eager("qwen3_moe")):
        with model.register_forward_pre_hook(change, with_kwargs=True):
            runs.append(generate(model, ids, mask, tokens=4))
    assert_same_run(*runs)
    assert counts.replays == 5


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("failing", [1, 3], ids=["first_step", "step_that_ran_ahead"])
def test_no_token_comes_from_failed_experts(failing, do_sample, device, counts, monkeypatch):
    """A failure makes a step's logits NaN, and is reported once that step has ended."""
    model, streamed, ended = harness.shared("qwen3_moe", device), [], []
    finish = _graph._Graph.finish

    def failing_finish(*arguments):
        ended.append(output := finish(*arguments))
        if len(ended) == failing:
            output[1]["logits"].fill_(torch.nan)
        return output

    def check(_):
        if len(ended) == failing:
            raise MemoryError("the experts failed")

    monkeypatch.setattr(_graph._Graph, "finish", failing_finish)
    monkeypatch.setattr(offload, "check", check)
    with pytest.raises(MemoryError):
        generate(model, IDS, tokens=8, do_sample=do_sample, streamer=Streamer(streamed.append))
    assert len(streamed) == 1 + failing  # The prompt, and the tokens before the failure.
    if do_sample and failing > 1:
        ended.clear()
        monkeypatch.setattr(offload, "check", lambda _: None)
        with pytest.raises(RuntimeError, match="the logits hold NaN"):
            generate(model, IDS, tokens=8, do_sample=True)


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3"])
def test_short_prompts_share_a_graph_for_each_padded_length(name, device, counts, monkeypatch):
    model, ids = harness.shared(name, device), tiny.tokens(17, 1)
    fused = copy.copy(model.forward.plan(model).step(model))
    fused._captures_prompts = True
    monkeypatch.setattr(model.forward.plan(model), "_step", fused)
    wanted, outputs = families.eager(name)(ids).logits, []
    for length in (16, 9, 3):
        outputs.append(step(model, ids[:, :length].to(device)))
        assert_same(outputs[-1].logits.cpu(), wanted[:, :length])
    assert (counts.captures, counts.replays) == (2, 3)
    assert_same(step(model, ids[:, 16:].to(device), outputs[0]).logits.cpu(), wanted[:, 16:])


def test_padded_lengths():
    lengths = {
        tokens: _prompts.padded_length(tokens) for tokens in range(1, _prompts.MAX_TOKENS + 1)
    }
    assert all(
        0 <= length - tokens < min(max(tokens, 8), 128) for tokens, length in lengths.items()
    )
    assert len(set(lengths.values())) == 12 and max(lengths.values()) == _prompts.MAX_TOKENS
