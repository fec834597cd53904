"""The CUDA and Triton kernels on a GPU."""

import numpy as np
import pytest
import torch

from moekit.golden import loader
from moekit.golden.compare import EXACT, assert_close
from moekit.golden.gpu_moe import CASES, sort_slots, with_gradients
from moekit.kernels import Router, dispatch, moe_experts
from moekit.kernels.gpu_moe.cuda import _hopper_passes, _library
from moekit.kernels.gpu_moe.cuda._library import LIBRARY
from tests.gpu_moe import autograd_suite, layers, module_suite, suites
from tests.gpu_moe.layers import assert_right, assert_same_bits, infer, random_layer, train

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16
needs_hopper = pytest.mark.skipif(
    "torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0)",
    reason="needs a Hopper GPU",
)
BACKENDS = [pytest.param("hopper", marks=needs_hopper), "triton"]


def on_gpu(arrays, dtype=BF16):
    return layers.to_tensors(arrays, "cuda", dtype)


@pytest.fixture
def no_syncs():
    def run(function, *arguments, **options):
        function(*arguments, **options)  # Loading a kernel may wait.
        torch.cuda.set_sync_debug_mode("error")
        try:
            return function(*arguments, **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return run


def test_the_cuda_library_is_built():
    assert LIBRARY.is_built(), "without it, the tests below would only try the fallbacks"
    assert LIBRARY.query("probe", 0).arch >= 80


@needs_hopper
@pytest.mark.parametrize("sizes", [(33, 3, 2, 136, 272), (2100, 5, 2, 264, 48)])
@pytest.mark.parametrize("biases", [False, True])
def test_a_pass_in_one_call_gives_the_bits_of_its_steps(sizes, biases, monkeypatch):
    tensors = on_gpu(random_layer(*sizes, biases=biases))
    whole = train(tensors, backend="hopper")
    monkeypatch.setattr(_hopper_passes, "_MAX_SCRATCH_VALUES", 0)
    assert_same_bits(train(tensors, backend="hopper"), whole)


class TestAutograd(autograd_suite.AutogradSuite):
    device, dtype = "cuda", BF16


@needs_hopper
class TestHopper(suites.ExpertsSuite):
    device, backend, dtypes = "cuda", "hopper", (BF16, torch.float16)

    # With 16384 rows in all, blocks run in pairs.
    @pytest.mark.parametrize(
        ("busiest", "hidden", "width"),
        [(2200, 136, 272), (16384, 136, 272), (16384, 56, 48), (16384, 392, 64)],
    )
    def test_row_counts_round_every_tile_edge(self, busiest, hidden, width):
        edges = [edge + step for edge in (8, 16, 64, 128, 192, 256) for step in (-1, 0, 1)]
        counts = [0, 1, busiest, *edges]
        arrays = random_layer(sum(counts), len(counts), 1, hidden, width, biases=True)
        ids = np.repeat(np.arange(len(counts)), counts)
        arrays["expert_ids"][:, 0] = np.random.RandomState(0).permutation(ids)
        self.check(arrays)

    @pytest.mark.parametrize(
        ("hidden", "width"), [(56, 48), (120, 112), (128, 128), (256, 256), (520, 528), (2184, 64)]
    )
    def test_sizes_round_every_tile_edge(self, hidden, width):
        self.check(random_layer(200, 3, 2, hidden, width, biases=True))

    @pytest.mark.parametrize(("tokens", "experts"), [(3000, 70), (4500, 33)])
    def test_many_tiles_for_each_block_give_the_same_bits(self, tokens, experts):
        arrays = random_layer(tokens, experts, 4, 264, 272, routing="holes")
        first, tensors = self.check(arrays), on_gpu(arrays)
        for _ in range(self.repeats):
            assert_same_bits(train(tensors, backend="hopper"), first)


class TestTriton(suites.ExpertsSuite):
    device, backend = "cuda", "triton"

    def dtypes_for(self, case):
        # Each type and shape compiles seven kernels.
        return self.dtypes if case.name == "ragged" else self.dtypes[:1]


class TestDispatch(suites.DispatchSuite):
    device = "cuda"

    def test_ids_out_of_range_name_no_expert(self):
        ids = torch.tensor([[2, -7], [2**32, 0], [99, 1]], device="cuda")
        assert_close(dispatch(ids, 3).order, sort_slots(ids, 3)["order"], EXACT)


class TestModule(module_suite.ModuleSuite):
    device, dtype, process_group, compiler = "cuda", BF16, "nccl", "inductor"

    @module_suite.every_router
    def test_no_host_sync(self, options, no_syncs):
        layer = self.layer(12, 3, router=Router(64, 12, 3, **options), num_shared_experts=1)
        assert all(g.any() for g in no_syncs(module_suite.gradients, layer, layer, self.tokens(33)))
        with torch.no_grad():
            assert no_syncs(layer, self.tokens(1)).any()


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("case", [c for c in CASES if c.name != "ragged"], ids=lambda c: c.name)
def test_decode_goldens(case, dtype):
    golden = loader.load("gpu_moe", case.name).tensors
    y = infer(on_gpu(golden, dtype), activation=case.params["activation"], backend="decode")
    assert_right({"y": y}, golden, dtype)


def test_decode_refuses_gradients():
    with pytest.raises(ValueError, match="no gradients"):
        train(on_gpu(random_layer(1, 3, 2, 64, 64)), backend="decode")


def test_without_the_cuda_library(monkeypatch, no_syncs):
    monkeypatch.setattr(_library, "_capability", lambda device: 0)
    arrays = random_layer(33, 3, 2, 64, 64, routing="holes")
    results = no_syncs(train, on_gpu(arrays), backend="triton")
    assert_right(results, with_gradients(**arrays), BF16)


def test_a_cuda_error_is_raised_and_does_not_linger(monkeypatch):
    arguments = dict.fromkeys(["expert_ids", "table", "scratch"], 0)
    arguments |= {"id_bytes": 4, "slots": 0, "top_k": 1, "experts": 1}
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0)
    with pytest.raises(RuntimeError, match="dispatch failed: invalid device"):
        LIBRARY.call("dispatch", 999, **arguments)
    monkeypatch.undo()
    assert dispatch(torch.zeros(4, 1, dtype=torch.int32, device="cuda"), 1).counts.item() == 4


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_host_sync(backend, no_syncs):
    tensors = on_gpu(random_layer(33, 3, 2, 64, 64, biases=True))
    with pytest.raises(RuntimeError, match="synchroniz"):
        no_syncs(train, tensors, backend="torch")
    assert_same_bits(no_syncs(train, tensors, backend=backend), train(tensors, backend=backend))


@pytest.mark.parametrize(("tokens", "run"), [(33, train), (1, infer)])
def test_a_cuda_graph_follows_new_routing(tokens, run):
    tensors = on_gpu(random_layer(tokens, 3, 2, 64, 64))
    run(tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(tensors)
    for seed in (1, 2):
        arrays = random_layer(tokens, 3, 2, 64, 64, seed=seed)
        for name, tensor in on_gpu(arrays).items():
            tensors[name].copy_(tensor)
        graph.replay()
        assert_right(results if run is train else {"y": results}, with_gradients(**arrays), BF16)


@pytest.mark.parametrize(("tokens", "run"), [(33, train), (1, infer)])
def test_runs_on_the_current_stream(tokens, run):
    tensors = on_gpu(random_layer(tokens, 3, 2, 64, 64))
    expected, x = run(tensors), tensors["x"].clone()
    tensors["x"].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        tensors["x"].copy_(x)
        results = run(tensors)
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_compiles_whole():
    compiled = torch.compile(moe_experts, fullgraph=True)
    tensors = on_gpu(random_layer(33, 3, 2, 64, 64, biases=True))
    assert_same_bits(train(tensors, compiled), train(tensors))
    tensors = on_gpu(random_layer(1, 3, 2, 64, 64))
    assert torch.equal(infer(tensors, compiled), infer(tensors, backend="decode"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_more_than_2_31_elements(backend):
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB of free GPU memory")
    arrays = random_layer(64, 8, 8, 4096, 64)
    copies = 2**31 // (64 * 8 * 4096) + 1
    tensors = on_gpu(arrays)
    for name in ("x", "expert_ids", "routing_weights", "dy"):
        tensors[name] = tensors[name].repeat(copies, 1)
    tensors["dy"][:-64] = 0  # The weights' gradients then come from the last rows alone.
    results = train(tensors, backend=backend)
    for name in ("y", "d_x", "d_routing_weights"):
        results[name] = results[name][-64:].clone()
    del tensors
    torch.cuda.empty_cache()
    assert_right(results, with_gradients(**arrays), BF16)
