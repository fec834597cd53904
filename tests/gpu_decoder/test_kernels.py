"""Each CUDA kernel against the same operation in torch and float32."""

import pytest
import torch

from moekit.golden.compare import Tolerance, assert_close
from moekit.kernels.decoder.description import (
    GroupedAttention,
    Linear,
    Norm,
    Rotary,
    Router,
    Softmax,
)
from moekit.kernels.gpu_decoder import TorchOps, _attention, _torch_ops, ops_for
from moekit.kernels.gpu_decoder._cuda_ops import LIBRARY, CudaOps

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not LIBRARY.path.exists(), reason="built without nvcc"),
]
EXACT = TorchOps(torch.float32)
FLOAT32 = Tolerance(row=1e-5, element=1e-4, floor=1)


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def ops(request):
    torch.manual_seed(0)
    ops = ops_for(torch.device("cuda", 0), request.param)
    assert isinstance(ops, CudaOps)
    return ops


def randn(ops, *shape):
    return torch.randn(shape, device="cuda").to(ops.dtype)


def assert_rounded(ours, exact, roundings=1):
    error = roundings * torch.finfo(ours.dtype).eps
    assert_close(ours.float().cpu(), exact.float().cpu(), Tolerance(error, 4 * error, floor=1))


@pytest.mark.parametrize(
    ("tokens", "hidden"), [(1, 2048), (3, 2880), (70, 36), (2, 8192), (2, 130)]
)
@pytest.mark.parametrize("addends", [0, 1, 2])
def test_add_norm(ops, tokens, hidden, addends):
    stream, norm = randn(ops, tokens, hidden).float(), Norm(randn(ops, hidden), 0.1, addends % 2)
    terms, wanted = [randn(ops, tokens, hidden) for _ in range(addends)], stream.clone()
    assert_rounded(ops.add_norm(stream, terms, 0.3, norm), EXACT.add_norm(wanted, terms, 0.3, norm))
    assert_close(stream.cpu(), wanted.cpu(), FLOAT32)


@pytest.mark.parametrize("tokens", [1, 7, 9, 16, 17])
@pytest.mark.parametrize(
    ("columns", "rows"), [(2048, (128, 4200, 512)), (2888, (33, 1, 16, 50)), (8, (40, 17))]
)
def test_project(ops, tokens, columns, rows):
    x = randn(ops, tokens, columns)
    biases = [randn(ops, count) if i % 2 == 0 else None for i, count in enumerate(rows)]
    linears = [Linear(randn(ops, n, columns), b) for n, b in zip(rows, biases, strict=True)]
    ours, wanted = ops.project(x, linears, linears[0]), EXACT.project(x.float(), linears)
    assert_close(ours[0].cpu(), wanted[0].cpu(), FLOAT32)
    assert_rounded(torch.cat(ours[1:], 1), torch.cat(wanted[1:], 1))


@pytest.mark.parametrize("length", [None, 5])
@pytest.mark.parametrize(
    ("size", "rotary", "norm", "clip", "vectors"),
    [
        (128, Rotary(128), "head", 0, 1),
        (40, Rotary(20, True), "all", 1.5, 1),
        (64, Rotary(16), "head", 0, 2),
        (256, Rotary(256), None, 0, 1),
    ],
)
def test_place_heads(ops, length, size, rotary, norm, clip, vectors):
    batch, tokens, heads, kv_heads = 3, 1 if length else 7, 9, 3
    norms = [
        Norm(randn(ops, size * (count if norm == "all" else 1)), 0.1, offset) if norm else Norm()
        for count, offset in ((heads, 0.0), (kv_heads, 1.0))
    ]
    op = GroupedAttention(*[Linear()] * 4, rotary, Softmax(heads, 1), *norms, clip)
    inputs = [randn(ops, batch * tokens, n * size) for n in (vectors * heads, kv_heads, kv_heads)]
    turns = 9 * torch.rand(batch * tokens, rotary.size, device="cuda")
    angles = _torch_ops.Angles(turns.cos(), turns.sin())
    cache = [randn(ops, batch, kv_heads, 7, size) for _ in range(2)]
    exact = [buffer.float() for buffer in cache]
    at = torch.tensor([length], device="cuda") if length else None
    wanted = EXACT.place_heads(op, [t.float() for t in inputs], angles, exact, at)
    assert_rounded(ops.place_heads(op, inputs, angles, cache, at), wanted)
    assert_rounded(torch.stack(cache), torch.stack(exact))


@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "size", "window", "has_sinks"),
    [
        (1, 32, 4, 128, 0, False),
        (3, 24, 2, 64, 130, True),
        (2, 4, 4, 40, 0, True),
        (40, 12, 4, 96, 1000, False),
        (2, 4, 2, 256, 0, False),
    ],
)
def test_one_graph_attends_at_every_length(ops, batch, heads, kv_heads, size, window, has_sinks):
    softmax = Softmax(heads, 2 * size**-0.5, window, 3 * randn(ops, heads) if has_sinks else None)
    q, length = randn(ops, batch, heads, size), torch.zeros(1, dtype=torch.int64, device="cuda")
    cache = [randn(ops, batch, kv_heads, 4500, size) for _ in range(2)]
    mask = torch.rand(batch, 4500, device="cuda") > 0.2
    mask[1:2, :300] = False
    ops.attend(softmax, q, cache, length, mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours = ops.attend(softmax, q, cache, length, mask)
    for position in (0, 15, 16, 127, 128, 301, 4095, 4096, 4499):
        length.fill_(position)
        mask[:, position] = True
        graph.replay()
        wanted = EXACT.attend(softmax, q.float(), [t.float() for t in cache], length, mask)
        assert_rounded(ours, wanted, roundings=2)


@pytest.mark.parametrize(("tokens", "keys"), [(1, 1), (1, 200), (150, 150), (70, 300)])
@pytest.mark.parametrize(
    ("size", "value_size", "window", "has_sinks"),
    [(128, 128, 0, False), (64, 64, 50, True), (48, 24, 0, False)],
)
def test_flash_attention_for_prompts(ops, tokens, keys, size, value_size, window, has_sinks):
    softmax = Softmax(8, 2 * size**-0.5, window, 3 * randn(ops, 8) if has_sinks else None)
    q, cache = (
        randn(ops, 2 * tokens, 8, size),
        [randn(ops, 2, 2, keys, n) for n in (size, value_size)],
    )
    wanted = _attention._attend(softmax, q.float(), [t.float() for t in cache], None)
    assert_rounded(_attention._attend(softmax, q, cache, None), wanted, roundings=2)


@pytest.mark.parametrize(
    ("experts", "settings"),
    [
        (128, {"top_k": 8}),
        (60, {"top_k": 4, "normalizes": False}),
        (8, {"top_k": 8, "uses_sigmoid": True, "normalizes": False}),
        (256, {"top_k": 8, "uses_sigmoid": True, "groups": 8, "kept_groups": 4, "scale": 2.5}),
        (512, {"top_k": 32}),
    ],
)
def test_route(ops, experts, settings):
    bias = torch.randn(experts, device="cuda") / 4 if "groups" in settings else None
    router, logits = (
        Router(selection_bias=bias, **settings),
        torch.randn(50, experts, device="cuda"),
    )
    (ids, weights), (wanted_ids, wanted) = ops.route(router, logits), EXACT.route(router, logits)
    assert torch.equal(ids, wanted_ids)
    assert_close(weights.cpu(), wanted.cpu(), FLOAT32)
    for row in ops.route(router, logits * torch.nan)[0].tolist():
        assert len(set(row) & set(range(experts))) == router.top_k
