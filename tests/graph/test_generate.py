"""Generating from a graph gives what transformers' eager model gives."""

import copy
import threading

import pytest
import torch
import transformers

from tests.decoder import families
from tests.decoder.families import assert_same, cache_of, step
from tests.graph import harness
from tests.models import tiny

pytestmark = pytest.mark.filterwarnings("error:decoding without")
both_steps = pytest.mark.parametrize("is_fused", [True, False], ids=["fused", "modules"])


def generate(model, ids, mask=None, tokens=6, **options):
    options = {"do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens, **options}
    mask = torch.ones_like(ids) if mask is None else mask
    inputs = {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}
    return model.generate(**inputs, return_dict_in_generate=True, output_logits=True, **options)


def assert_same_run(ours, theirs):
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert_same(torch.stack(ours.logits).cpu(), torch.stack(theirs.logits).cpu())


def assert_same_cache(ours, theirs, mask):
    """What is stored for padding means nothing."""
    for mine, wanted in zip(ours.layers, theirs.layers, strict=True):
        assert mine.get_seq_length() == wanted.get_seq_length()
        real = torch.nn.functional.pad(mask, (0, wanted.get_seq_length() - mask.shape[1]), value=1)
        real = real[:, -wanted.keys.shape[2] :].bool()
        for a, b in ((mine.keys.cpu(), wanted.keys), (mine.values.cpu(), wanted.values)):
            assert_same(a.transpose(1, 2)[real], b.transpose(1, 2)[real])
        assert type(mine) is type(wanted)


def with_cache(output, cache):
    return {"cache" if "cache" in output else "past_key_values": cache}


@pytest.mark.parametrize(
    ("name", "is_fused"),
    [*((name, True) for name in families.VARIANTS), ("qwen2_moe", False), ("deepseek_v3", False)],
)
def test_a_padded_batch_outgrows_its_context(name, is_fused, device, counts):
    model, (ids, mask) = harness.shared(name, device, is_fused), families.padded(13)
    assert ("graph of the fused step" if is_fused else "graph of its own modules") in repr(model)
    ours, theirs = (generate(m, ids, mask) for m in (model, families.eager(name)))
    assert_same_run(ours, theirs)
    assert (counts.captures, counts.replays) == (2, 5)
    assert_same_cache(cache_of(ours), cache_of(theirs), mask)


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3"])
def test_prompts_continue_a_cache(name, device, counts):
    model, ids, output = harness.shared(name, device, True), tiny.tokens(24), None
    wanted = families.eager(name)(ids).logits
    for begin, end in [(0, 1), (1, 2), (2, 9), (9, 10), (10, 24)]:
        output = step(model, ids[:, begin:end].to(device), output)
        assert_same(output.logits.cpu(), wanted[:, begin:end])
    assert counts.replays == 2


@pytest.mark.parametrize("search", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_linear_attention_keeps_its_state(search, device, counts):
    model, (ids, mask) = harness.shared("qwen3_next", device), families.padded(8)
    for prompt in (ids, ids.flip(1)):
        runs = [
            generate(m, prompt, mask, 4, **search) for m in (model, families.eager("qwen3_next"))
        ]
        assert_same_run(*runs)
        del runs
    assert (counts.captures, counts.replays) == (1, 6)


@both_steps
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"prompt_lookup_num_tokens": 2},
        {"guidance_scale": 1.5},
        {"prefill_chunk_size": 4},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_searches(options, is_fused, device, counts):
    model, ids = harness.shared("qwen2_moe", device, is_fused), tiny.tokens(4, 1).repeat(1, 2)
    assert_same_run(*(generate(m, ids, **options) for m in (model, families.eager("qwen2_moe"))))
    assert counts.replays


def test_sampling_streaming_and_stopping(device, counts, monkeypatch):
    class Streamer(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            pass

    def sample(model):
        torch.manual_seed(0)
        stop = transformers.StoppingCriteriaList([lambda ids, _: ids[:, 0] * 0 + ids.shape[1] > 18])
        options = {"do_sample": True, "streamer": Streamer(), "stopping_criteria": stop}
        return generate(model, tiny.tokens(12, 1), tokens=50, **options), options["streamer"]

    # A GPU has its own random numbers, so the reference is the same model without its graphs.
    model = harness.load("qwen3_moe", device)
    ours, streamed = sample(model)
    del model.forward
    assert_same_run(ours, sample(model)[0])
    assert streamed == ours.sequences[0].tolist() and len(streamed) == 19
    # The last step was started ahead, and not needed.
    assert (counts.captures, counts.replays) == (2, 7)


@both_steps
def test_later_prompts_reuse_the_graph_and_leave_no_trace(is_fused, device, counts):
    model, eager = harness.shared("qwen3_moe", device, is_fused), families.eager("qwen3_moe")
    for buffer in cache_of(generate(model, tiny.tokens(12, 3), tokens=2)).layers[0].buffers:
        buffer.fill_(torch.nan)
    for ids, mask in (families.padded(9), (tiny.tokens(3, 3), None)):
        with torch.inference_mode(mask is None):
            assert_same_run(generate(model, ids, mask, 3), generate(eager, ids, mask, 3))
    assert (counts.captures, counts.replays) == (1, 5)


@both_steps
def test_a_returned_cache_survives_other_prompts_and_copies(is_fused, device, counts):
    model, eager = harness.shared("qwen2_moe", device, is_fused), families.eager("qwen2_moe")
    first, wanted = (generate(m, tiny.tokens(5), tokens=4) for m in (model, eager))
    generate(model, tiny.tokens(5, seed=2), tokens=3)
    longer = torch.cat([wanted.sequences, tiny.tokens(3)], dim=1)
    for ids, cache in (
        (wanted.sequences, copy.deepcopy(cache_of(first))),
        (longer, cache_of(first)),
    ):
        ours = generate(model, ids, tokens=3, **with_cache(first, cache))
        assert_same_run(ours, generate(eager, ids, tokens=3))


def test_a_cache_may_be_read_cropped_and_narrowed_between_tokens(device, counts):
    model, ids = harness.shared("qwen3_moe", device, True), tiny.tokens(12, 3)
    wanted, ids = families.eager("qwen3_moe")(ids).logits, ids.to(device)
    output = step(model, ids[:, 8:9], step(model, ids[:, :8]))
    cache = cache_of(output)
    keys = cache.layers[0].keys
    before = keys.clone()
    assert_same(step(model, ids[:, 9:10], output).logits.cpu(), wanted[:, 9:10])
    cache.crop(-3)
    step(model, ids[:, :1], output)
    cache.crop(-1)
    assert_same(step(model, ids[:, 7:8], output).logits.cpu(), wanted[:, 7:8])
    cache.reorder_cache(torch.tensor([2, 0], device=device))
    assert_same(step(model, ids[[2, 0], 8:9], output).logits.cpu(), wanted[[2, 0], 8:9])
    assert torch.equal(keys, before) and counts.replays == 5


def test_threads_share_a_model(device, counts):
    model, prompts = (
        harness.shared("qwen3_moe", device, True),
        [tiny.tokens(n, n % 2 + 1) for n in (11, 12)],
    )
    results = {}

    def work(index):
        results[index] = generate(model, prompts[index], tokens=8, do_sample=True, top_k=1)

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index, ids in enumerate(prompts):
        assert_same_run(results[index], generate(families.eager("qwen3_moe"), ids, tokens=8))
    assert counts.replays == 14
