"""What a graph cannot hold runs eagerly with one warning, and edits of the model are noticed."""

import copy
import gc
import warnings
import weakref

import pytest
import torch

from moekit.kernels.models import graph
from moekit.kernels.models.graph import _cache, _capture
from tests.decoder import families
from tests.decoder.families import assert_same, cache_of, step
from tests.graph import harness
from tests.graph.test_generate import assert_same_run, both_steps, generate
from tests.models import tiny

pytestmark = pytest.mark.filterwarnings("error:decoding without")
IDS = tiny.tokens(6)


def assert_eager_with_one_warning(model, name, reason, counts, ids=IDS, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            ours = generate(model, ids, tokens=3, **options)
    assert_same_run(ours, generate(copy.deepcopy(families.eager(name)), ids, tokens=3))
    (said,) = [str(w.message) for w in caught if "without a CUDA graph" in str(w.message)]
    assert reason in said and not counts.replays


def test_a_hook_is_called_until_it_is_removed(device, counts):
    model, calls = harness.load("mixtral", device), []
    with model.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1)):
        assert_eager_with_one_warning(model, "mixtral", "a module is hooked", counts)
        assert "no CUDA graph, since a module is hooked" in repr(model)
    generate(model, IDS, tokens=3)
    assert (len(calls), counts.replays) == (6, 2)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"output_hidden_states": True}, "output_hidden_states is set"),
        ({"cache_implementation": "static", "disable_compile": True}, "the cache is a StaticCache"),
    ],
    ids=["hidden_states", "static_cache"],
)
def test_an_unusual_call(options, reason, device, counts):
    model = harness.shared("olmoe", device)
    model.forward._warned.clear()
    assert_eager_with_one_warning(model, "olmoe", reason, counts, **options)
    generate(model, IDS, tokens=3)
    assert counts.replays == 2


@both_steps
def test_the_tokenizer_that_generate_passes_on_changes_nothing(is_fused, device, counts):
    model, ids = harness.shared("qwen3_moe", device, is_fused), IDS.to(device)
    output = step(model, ids[:, :4])
    for position in (4, 5):
        output = step(model, ids[:, position, None], output, tokenizer=object())
    assert_same(output.logits.cpu(), families.eager("qwen3_moe")(IDS).logits[:, 5:])
    assert (counts.captures, counts.replays) == (1, 2)


@both_steps
def test_code_that_waits_for_the_device(is_fused, device, counts):
    model = harness.load("olmoe/dynamic", device, is_fused)
    reason = "reads a value back from the GPU (modeling_rope_utils.py"
    assert_eager_with_one_warning(model, "olmoe/dynamic", reason, counts)


@pytest.mark.parametrize(
    ("function", "waits"),
    [
        (lambda x: x.sum().item(), True),
        (lambda x: x.nonzero(), True),
        (lambda x: x[x > 0], True),
        (lambda x: x.repeat_interleave(x), True),
        (lambda x: x.repeat_interleave(x, output_size=6), False),
        (lambda x: x[x], False),
    ],
)
def test_the_guard_knows_which_ops_wait(function, waits):
    x = torch.arange(4)
    try:
        with _capture.SyncGuard(x.device, is_capturing=True):
            function(x)
    except _capture.WaitError:
        assert waits
    else:
        assert not waits


def test_cudnn_attention_is_off_except_in_training(device, counts):
    model, seen = harness.load("mixtral", device), []
    model.lm_head.register_forward_hook(
        lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled())
    )
    for is_training in (False, True):
        model.train(is_training)(IDS.to(device))
    assert seen == [False, True] and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_wrong_call_raises_and_costs_nothing_later(device, counts):
    model, ids = harness.shared("qwen3_moe", device), IDS.to(device)
    output = step(model, ids[:, :5])
    with pytest.raises((RuntimeError, ValueError)):
        step(model, ids[:, 5:].float(), output)
    assert_same(
        step(model, ids[:, 5:], output).logits.cpu(), families.eager("qwen3_moe")(IDS).logits[:, 5:]
    )
    assert counts.replays == 1


@both_steps
def test_edits_take_effect(is_fused, device, counts, monkeypatch):
    harness.as_for_a_gpu(monkeypatch, is_fused)
    model, eager = (
        harness.load("qwen3_moe", device, is_fused),
        copy.deepcopy(families.eager("qwen3_moe")),
    )

    def replace(layer):
        layer.self_attn.o_proj.weight.data = layer.self_attn.o_proj.weight * 2

    edits = [
        (lambda base: None, 1),
        (lambda base: base.layers[0].self_attn.q_proj.weight.mul_(2), 1),
        (lambda base: replace(base.layers[1]), 2),
        (lambda base: setattr(base.layers[1].self_attn, "scaling", 0.5), 3),
        (lambda base: setattr(base.rotary_emb, "inv_freq", base.rotary_emb.inv_freq / 2), 4),
    ]
    for edit, captures in edits:
        edit(model.model), edit(eager.model)
        assert_same_run(generate(model, IDS, tokens=2), generate(eager, IDS, tokens=2))
        assert counts.captures == captures


def test_a_part_that_differs_from_its_description_is_captured_as_it_is(device, counts):
    model, eager = harness.load("qwen3_moe", device), copy.deepcopy(families.eager("qwen3_moe"))
    for each in (model, eager):
        each.model.layers[1].post_attention_layernorm = torch.nn.LayerNorm(128, device=each.device)
        each.requires_grad_(False).eval()
    assert "its own modules; no fused step, since" in repr(model)
    assert_same_run(generate(model, IDS, tokens=3), generate(eager, IDS, tokens=3))
    assert counts.replays == 2


def test_an_adapter_is_captured_and_may_be_changed(device, counts):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)  # peft draws the adapter from the global generator.
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    models = harness.load("qwen3_moe", device), copy.deepcopy(families.eager("qwen3_moe"))
    ours, theirs = (peft.get_peft_model(model, copy.deepcopy(config)).eval() for model in models)
    peft.set_peft_model_state_dict(ours, peft.get_peft_model_state_dict(theirs))

    def halve(model):
        model.base_model.model.model.layers[0].self_attn.q_proj.scale_layer(0.5)

    for edit in (lambda _: None, halve, lambda model: model.merge_adapter()):
        edit(ours), edit(theirs)
        assert_same_run(generate(ours, IDS, tokens=3), generate(theirs, IDS, tokens=3))
    assert (counts.captures, counts.replays) == (3, 6)


def test_a_large_context_goes_with_its_cache(device, counts, monkeypatch):
    monkeypatch.setattr(_cache, "SPARE_BYTES", 0)
    model = harness.shared("qwen3_moe", device)
    cache = cache_of(generate(model, IDS, tokens=2))
    buffer = weakref.ref(cache.layers[0].buffers[0])
    del cache
    assert buffer() is None


def test_a_deleted_model_is_freed_without_the_collector(device, counts):
    model = harness.load("qwen3_moe", device)
    generate(model, IDS, tokens=2)
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(model.lm_head.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_methods_outlive_their_model(device, counts):
    model, eager = harness.load("qwen3_moe", device), families.eager("qwen3_moe")
    forward, count, gone = model.forward, model.num_parameters, weakref.ref(model)
    del model
    assert gone() is None and count() == eager.num_parameters()
    output = step(forward, IDS[:, 5:].to(device), step(forward, IDS[:, :5].to(device)))
    assert_same(output.logits.cpu(), eager(IDS).logits[:, 5:])
    assert counts.replays == 1


def test_a_deep_copy_runs_its_own_weights(device, counts):
    model = copy.deepcopy(families.eager("qwen3_moe")).to(device)
    graph.install(model)
    twin = copy.deepcopy(model)
    twin.lm_head.weight.mul_(2)
    forward, wanted = twin.forward, 2 * model(IDS.to(device)).logits
    assert_same(twin(IDS.to(device)).logits, wanted)
    del twin
    assert_same(forward(IDS.to(device)).logits, wanted)


@pytest.mark.slow
def test_a_compiler_sees_the_stock_model(counts, device):
    model = harness.shared("qwen3_moe", device, True)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    wanted = families.eager("qwen3_moe")(IDS).logits
    assert_same(compiled(IDS.to(device), use_cache=False).logits.cpu(), wanted)


@pytest.mark.parametrize("tokens", [1, 511, 512, 513, 4096, 4097, 100_000])
def test_a_context_wastes_little(tokens):
    assert tokens <= _cache.capacity_for(tokens) <= tokens + max(511, tokens // 4)
