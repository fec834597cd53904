"""The CPU and the GPU together, and training through the back end."""

import contextlib
import gc

import pytest
import torch
import transformers

from moekit.golden.compare import EXACT, Tolerance, assert_close
from moekit.golden.cpu_moe import layer_tolerance
from moekit.kernels import load_model
from moekit.kernels.models import _memory_plan, count_routing, pack_model, read_outline
from tests.models import tiny

pytestmark = pytest.mark.gpu

# The GPU's experts round their intermediate to bf16, and the sum of both sides is rounded again.
BF16 = layer_tolerance("int8", torch.bfloat16, against="original")
MASK = torch.tensor([[1, 0, 0, 1, 0, 1, 0, 0], [0, 0, 0, 0, 0, 0, 0, 1]]).bool()


@contextlib.contextmanager
def no_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def batch(tokens, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(tokens, 128, generator=generator).bfloat16()
    weights, ids = torch.randn(tokens, tiny.EXPERTS, generator=generator).softmax(-1).topk(2)
    return x.cuda(), ids.cuda(), weights.bfloat16().cuda()


def assert_right(y, reference, inputs):
    x, ids, weights = (tensor.cpu() for tensor in inputs)
    assert_close(y, reference(x.float(), ids, weights.float()), BF16, dtype=torch.bfloat16)


def layers(family, folder=None, **options):
    model = load_model(folder or tiny.published(family), device="cuda", **options)
    assert model.dtype == torch.bfloat16 and model.device.type == "cuda"
    return list(zip(tiny.experts_of(model), tiny.experts_of(tiny.build(family)), strict=True))


@pytest.mark.parametrize("gpu_experts", [0, 3, 8, MASK], ids=["0", "3", "8", "mask"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_layers_are_right_and_never_sync(family, gpu_experts):
    for ours, reference in layers(family, gpu_experts=gpu_experts):
        batches = [batch(tokens, seed) for seed, tokens in enumerate([1, 4100, 65, 7, 64, 1, 130])]
        with no_syncs():
            outputs = [ours(*inputs) for inputs in batches]
        for y, inputs in zip(outputs, batches, strict=True):
            assert_right(y, reference, inputs)
        assert ours(*batch(0)).shape == (0, 128)


def test_python_does_not_wait_for_the_stream():
    (ours, reference), _ = layers("mixtral", gpu_experts=3)
    inputs = batch(5)
    ours(*inputs)
    torch.cuda._sleep(2_000_000_000)
    y = ours(*inputs)
    assert not torch.cuda.current_stream().query()
    assert_right(y, reference, inputs)


@pytest.mark.parametrize("share", [0.5, 1])
@pytest.mark.parametrize("packed", [False, True])
def test_streamed_layers_are_right_and_never_sync(packed, share, tmp_path):
    if packed:
        pack_model(tiny.published("gpt_oss"), tmp_path, "int8")
    pairs = layers("gpt_oss", tmp_path if packed else None, gpu_experts=MASK, stream_experts=share)
    inputs = batch(130)
    outputs = [ours(*inputs) for ours, _ in pairs]
    for y, (ours, reference) in zip(outputs, pairs, strict=True):
        with no_syncs():
            again = ours(*inputs)
        assert torch.equal(again, y)
        assert_right(y, reference, inputs)


def test_a_model_that_leaves_the_gpu_takes_its_buffers_along():
    model = load_model(tiny.published("mixtral"), device="cuda", stream_experts=1)
    memory = tiny.experts_of(model)[0].cpu_layer.memory()[0][0]
    logits = model(tiny.tokens(40).cuda()).logits
    assert memory.is_pinned()
    model.cpu()
    assert not memory.is_pinned()
    assert torch.equal(model.cuda()(tiny.tokens(40).cuda()).logits, logits)


@pytest.mark.parametrize("length", [1, 9])
def test_a_failure_on_the_cpu_raises_before_any_logits(length):
    model = load_model(tiny.published("mixtral"), device="cuda")
    tiny.experts_of(model)[-1].register_forward_pre_hook(lambda _, a: (a[0], a[1] + 50, a[2]))
    with pytest.raises(ValueError, match="the CPU's experts failed"):
        model(tiny.tokens(length).cuda())


@pytest.mark.parametrize("tokens", [1, 70])
def test_a_cuda_graph_replays_with_new_routing(tokens):
    pairs, static = layers("gpt_oss", gpu_experts=MASK), batch(tokens)
    for ours, _ in pairs:
        ours(*static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = [ours(*static) for ours, _ in pairs]
    for seed in range(1, 5):
        pairs[0][0](*batch(100 + seed))  # Eager calls in between share the pinned buffers.
        for target, source in zip(static, batch(tokens, seed), strict=True):
            target.copy_(source)
        graph.replay()
        for y, (_, reference) in zip(outputs, pairs, strict=True):
            assert_right(y, reference, static)


def test_two_streams_share_the_buffers_safely():
    (ours, reference), _ = layers("mixtral", gpu_experts=2)
    streams, batches = [torch.cuda.Stream() for _ in range(2)], [batch(9, n) for n in range(8)]
    torch.cuda.synchronize()
    outputs = []
    for index, inputs in enumerate(batches):
        with torch.cuda.stream(streams[index % 2]):
            outputs.append(ours(*inputs))
    torch.cuda.synchronize()
    for y, inputs in zip(outputs, batches, strict=True):
        assert_right(y, reference, inputs)


def test_a_model_may_be_deleted_while_its_work_is_queued():
    (ours, reference), other = layers("mixtral")
    inputs = batch(3)
    ours(*inputs)
    torch.cuda._sleep(2_000_000_000)
    y = ours(*inputs)
    del ours, other
    gc.collect()
    assert_right(y, reference, inputs)


def test_a_packed_model(tmp_path):
    pack_model(tiny.published("gpt_oss"), tmp_path, "int8")
    for ours, reference in layers("gpt_oss", tmp_path, gpu_experts=MASK):
        assert_right(ours(*batch(20)), reference, batch(20))


def test_generate_with_experts_placed_by_counts(tmp_path):
    folder = tiny.published("mixtral")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.decode(tiny.tokens(64)[0])
    counts = count_routing(load_model(folder, device="cuda"), text, tokenizer)
    folder = tiny.without_routing_choices("mixtral", tmp_path)
    model = load_model(folder, "bf16", "float32", "cuda", gpu_experts=1, routing_counts=counts)
    assert [m.gpu_experts for m in tiny.experts_of(model)] == [
        (n,) for n in counts.argmax(1).tolist()
    ]
    generated = model.generate(tiny.tokens(4, batch=1).cuda(), max_new_tokens=6, do_sample=False)
    tiny.assert_greedy(generated, 4, tiny.eager(folder))


def test_a_cpu_model_may_be_moved_to_the_gpu_as_pipeline_does(tmp_path):
    model = load_model(tiny.without_routing_choices("mixtral", tmp_path), format="bf16")
    with pytest.warns(UserWarning, match="loaded for the CPU") as seen:
        assert model.to("cuda").to("cuda") is model
    assert len(seen) == 1 and seen[0].filename == __file__
    generated = model.generate(tiny.tokens(4, batch=1).cuda(), max_new_tokens=6, do_sample=False)
    tiny.assert_greedy(generated, 4, tiny.eager(tmp_path))


def test_compiled_into_cuda_graphs():
    (ours, _), _ = layers("mixtral", gpu_experts=3)
    compiled = torch.compile(ours, backend="cudagraphs", fullgraph=True)
    with torch.no_grad():
        for seed in range(5):
            torch.compiler.cudagraph_mark_step_begin()
            assert_close(compiled(*batch(1, seed)), ours(*batch(1, seed)), EXACT)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_back_end_gradients_in_bf16(family):
    ours, reference = (tiny.experts_of(tiny.build(family))[0].requires_grad_() for _ in range(2))
    ours.config._experts_implementation = "moekit"
    ours.to("cuda", torch.bfloat16)
    if family == "gpt_oss":  # At the clamp the gradient jumps, and rounding picks the side.
        for module in (ours, reference):
            module.gate_up_proj.data /= 4
    x, ids, weights = batch(256)
    gradient = batch(256, seed=1)[0]
    ours(x, ids, weights)
    with no_syncs():
        y = ours(x, ids, weights)
        y.backward(gradient)
    assert_right(y, reference, (x, ids, weights))
    reference(x.cpu().float(), ids.cpu(), weights.cpu().float()).backward(gradient.cpu().float())
    tolerance = Tolerance(BF16.row, BF16.element, floor=1)
    for mine, theirs in zip(ours.parameters(), reference.parameters(), strict=True):
        assert_close(mine.grad, theirs.grad, tolerance, dtype=torch.bfloat16)


def test_training_follows_eager():
    ids, losses = tiny.tokens(32, batch=8).cuda(), {}
    for implementation in ("eager", "moekit"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tiny.published("qwen3_moe"), dtype=torch.float32, experts_implementation=implementation
        ).cuda()
        model.requires_grad_(False).train()
        trained = [p.requires_grad_() for m in tiny.experts_of(model) for p in m.parameters()]
        optimizer, curve = torch.optim.Adam(trained, lr=1e-3), []
        for _ in range(20):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(ids, labels=ids).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            curve.append(loss.detach())
        losses[implementation] = torch.stack(curve).cpu()
    assert losses["moekit"][-1] < 0.8 * losses["moekit"][0]
    assert_close(losses["moekit"], losses["eager"], Tolerance(row=0.02, element=0.02))


@pytest.mark.slow
def test_generate_with_a_static_cache_which_compiles_the_model(tmp_path):
    folder = tiny.without_routing_choices("granitemoe", tmp_path)
    model = load_model(folder, "bf16", "float32", "cuda", gpu_experts=3)
    options = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": "static"}
    options["compile_config"] = transformers.CompileConfig(fullgraph=True)
    generated = model.generate(tiny.tokens(4, batch=1).cuda(), **options)
    tiny.assert_greedy(generated, 4, tiny.eager(folder))


def test_packed_dense_layers_are_expanded_on_the_gpu(tmp_path):
    folder = tiny.without_routing_choices("mixtral", tmp_path / "model")
    pack_model(folder, tmp_path / "packed", dense_format="int8")
    wanted, ids = tiny.eager(folder)(tiny.tokens()).logits, tiny.tokens().cuda()
    opened = load_model(tmp_path / "packed", dtype=torch.float32, device="cuda")
    for model in (opened, load_model(tmp_path / "packed").cuda()):
        # A dozen products in int8, each of which errs by about 1%.
        assert (model(ids).logits.cpu() - wanted).norm() < 0.06 * wanted.norm()


def test_calibration_on_the_gpu_repeats_itself_and_does_as_well_as_the_cpu(tmp_path, monkeypatch):
    folder = tiny.without_routing_choices("mixtral", tmp_path / "model")
    words = tiny.tokens(1280, batch=1)[0] % 16 + 4
    (text := tmp_path / "text").write_text(" ".join(f"w{word}" for word in words[:1024].tolist()))
    wanted, errors = tiny.eager(folder)(words[None, 1024:]).logits, {}
    for name in ("gpu", "again", "cpu"):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda name=name: name != "cpu")
            pack_model(folder, tmp_path / name, "int4", dense_format="int4", calibration_text=text)
        errors[name] = (load_model(tmp_path / name)(words[None, 1024:]).logits - wanted).norm()
    first, second = ((tmp_path / name / "moekit.json").read_text() for name in ("gpu", "again"))
    assert first == second and torch.cuda.get_device_name() in first
    assert errors["gpu"] < 1.2 * errors["cpu"]


def test_auto_fills_what_is_free_and_the_model_then_runs(monkeypatch):
    folder, ids = tiny.published("qwen3_moe"), tiny.tokens(40).cuda()
    whole = load_model(folder, "int8", device="cuda", gpu_experts="auto")
    assert [len(layer.gpu_experts) for layer in tiny.experts_of(whole)] == [tiny.EXPERTS] * 2
    request = _memory_plan.Request("int8", None, whole.dtype, whole.device, context=64)
    sizes = _memory_plan.Sizes.of(read_outline(folder), request)
    free = sizes.dense + sizes.context + 11 * sizes.on_gpu[0] + _memory_plan._MARGIN_BYTES
    monkeypatch.setattr(_memory_plan, "available_on_gpu", lambda _: free)
    options = {"gpu_experts": "auto", "context": 64, "stream_experts": 0}
    split = load_model(folder, "int8", device="cuda", **options)
    assert [len(layer.gpu_experts) for layer in tiny.experts_of(split)] == [8, 3]
    inputs = batch(40)
    for ours, theirs in zip(
        tiny.experts_of(split), tiny.experts_of(tiny.build("qwen3_moe")), strict=True
    ):
        assert_right(ours(*inputs), theirs, inputs)
    assert split.generate(ids[:1], max_new_tokens=4, min_new_tokens=4).shape == (1, 44)
    with pytest.raises(MemoryError, match="for a context of 1000000000 tokens"):
        load_model(folder, device="cuda", context=10**9)
