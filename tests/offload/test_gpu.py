"""The hand-over and streaming on a real GPU."""

import gc
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moekit.kernels import CpuExperts, CpuPool
from moekit.kernels.models.offload import CpuLayer, Offload, _locking, _offload
from tests.offload import suite
from tests.offload.suite import ALL, GAPS, assert_right, make_layer, on_cpu

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


class TestOnGpu(suite.Suite):
    device = GPU
    dtypes = (torch.bfloat16, torch.float32)


batch = TestOnGpu().batch


def two_layers(share="auto"):
    layers = [CpuLayer(make_layer(0), ALL), CpuLayer(make_layer(1), GAPS)]
    return layers, Offload(layers, share)


def test_the_gpu_works_while_the_cpu_does():
    slow = CpuExperts.from_weights(*torch.ones(3, 8, 512, 512), pool=CpuPool(1), isa="scalar")
    one, x = Offload([CpuLayer(slow, ALL)]), torch.ones(1024, 512, device="cuda")
    ids = torch.arange(8, device="cuda").repeat(len(x), 1)
    start, gpu_done, cpu_done = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    for _ in range(2):  # The first call compiles.
        start.record()
        one.run(0, x, ids, ids.float(), gpu_done.record)
        cpu_done.record()
        torch.cuda.synchronize()
    assert start.elapsed_time(gpu_done) < gpu_done.elapsed_time(cpu_done)


@pytest.mark.parametrize("tokens", [1, 300])
def test_a_graph_replays_after_a_pause_and_reports_a_failure(tokens):
    (layers, both), static = two_layers(), batch(tokens)
    both.run(0, *static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = [both.run(index, *static) for index in (0, 1)]
    for seed in range(200):
        for target, source in zip(static, batch(tokens, seed), strict=True):
            target.copy_(source)
        time.sleep(0.1 if seed % 64 == 0 else 0)
        graph.replay()
        for y, layer in zip(outputs, layers, strict=True):
            assert torch.equal(y.cpu(), on_cpu(layer, *static))
    both.check()
    static[1].fill_(99)
    graph.replay()
    assert outputs[0].isnan().all()
    with pytest.raises(ValueError, match="has 99"):
        both.check()


def test_without_triton_the_tokens_go_by_copies(monkeypatch):
    monkeypatch.setitem(sys.modules, suite.KERNELS, None)
    (layers, both), static = two_layers(0.5), batch(5)
    with pytest.warns(RuntimeWarning, match="Triton cannot run here"):
        both.prepare(static[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = [both.run(index, *static, static[0].clone) for index in (0, 1)]
    for seed in range(50):
        for target, source in zip(static, batch(5, seed), strict=True):
            target.copy_(source)
        graph.replay()
        for y, layer in zip(outputs, layers, strict=True):
            assert torch.equal(y.cpu(), on_cpu(layer, *static) + static[0].cpu())
    assert_right(both.run(1, *batch(4100)), layers[1], *batch(4100))


def test_threads_and_streams_share_a_model():
    layers, both = two_layers(0.5)
    batches = [batch(1 if seed % 2 else 40, seed) for seed in range(24)]

    def run(inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [both.run(index, *inputs) for index in (0, 1)]

    with ThreadPoolExecutor(3) as threads:
        for outputs, inputs in zip(threads.map(run, batches), batches, strict=True):
            for y, layer in zip(outputs, layers, strict=True):
                assert_right(y, layer, *inputs)


@pytest.mark.parametrize("share", [0, 0.5])
def test_queued_work_outlives_its_model_and_the_memory_is_then_unlocked(share):
    (layers, both), inputs = two_layers(share), batch(40)
    both.run(0, *inputs)
    memory = layers[0].experts.memory()[0][0]
    assert memory.is_pinned() == bool(share)
    torch.cuda._sleep(500_000_000)
    y = both.run(0, *inputs)
    assert not torch.cuda.current_stream().query()
    del both
    gc.collect()
    assert not memory.is_pinned()
    assert_right(y, layers[0], *inputs)


def test_a_fork_copies_no_locked_memory():
    (layers, both), inputs = two_layers(0.5), batch(40)
    y, memory = both.run(0, *inputs), layers[0].experts.memory()[0][0].numpy()

    def child_has_weights():
        if not (child := os.fork()):
            os._exit(int(memory.any()))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert child_has_weights() == 0
    assert torch.equal(both.run(0, *inputs), y)
    both.leave_all_but(torch.device("cpu"))
    assert child_has_weights() == 1


def test_a_mapped_layer_streams(tmp_path):
    make_layer().save(tmp_path / "layer")
    layer, inputs = CpuLayer(CpuExperts.load(tmp_path / "layer", mmap=True), ALL), batch(40)
    y = Offload([layer], 1).run(0, *inputs)
    assert_right(y, layer, *inputs)
    assert not torch.equal(y.cpu(), on_cpu(layer, *inputs))


def test_a_refusal_to_lock_leaves_the_cpu_at_work_and_nothing_locked():
    (layers, both), inputs = two_layers(1), batch(40)
    locked = _locking.LockedMemory([layers[1].experts], GPU)  # CUDA locks no page twice.
    with pytest.warns(RuntimeWarning, match="cannot page-lock"):
        y = both.run(0, *inputs)
    assert torch.equal(y.cpu(), on_cpu(layers[0], *inputs))
    assert not layers[0].experts.memory()[0][0].is_pinned()
    del locked


def test_measured_rates_give_the_same_bits_on_every_call(monkeypatch):
    monkeypatch.setattr(_offload, "_MIN_STREAMED_BYTES", 0)
    (layers, both), inputs = two_layers(), batch(2000)
    rates, y = both.prepare(inputs[0]).rates, both.run(1, *inputs)
    assert rates.copy > 0 and rates.read + rates.multiply > 0
    assert_right(y, layers[1], *inputs)
    assert torch.equal(both.run(1, *inputs), y)
