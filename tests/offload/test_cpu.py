"""The CPU stands in for the GPU, with the real server and the kernels in Triton's interpreter."""

import os
import time

import pytest
import torch

from moekit.kernels.models.offload import CpuLayer, Offload, _locking, check_share
from moekit.kernels.models.offload._split import Rates, streamed_share
from moekit.tools.verify.shared import triton_adapter
from tests.offload import suite

interpreter = pytest.importorskip("triton.runtime.interpreter")
pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="the kernels run on the GPU instead"
)
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _without_a_gpu(monkeypatch):
    import triton.language as tl

    from moekit.kernels.models.offload import _by_kernels as _kernels

    triton_adapter.patch_loop_bounds(interpreter)
    # The interpreter has no assembly.
    monkeypatch.setattr(_kernels, "_release", lambda *arguments: tl.store(*arguments))
    monkeypatch.setattr(_kernels, "_acquire", lambda pointer: tl.load(pointer))
    monkeypatch.setattr(_kernels, "_nanoseconds", lambda: tl.full((), time.time_ns(), tl.int64))


class TestInterpreted(suite.Suite):
    device = CPU
    dtypes = (torch.float32, torch.float16)


def test_an_idle_server_sleeps_and_a_forked_child_leaves_it_alone():
    layer, inputs = CpuLayer(suite.make_layer(), suite.ALL), TestInterpreted().batch(1)
    one = Offload([layer])
    one.run(0, *inputs)
    time.sleep(0.05)
    start = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - start < 0.05
    if not (child := os.fork()):
        one._route = None
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert torch.equal(one.run(0, *inputs), suite.on_cpu(layer, *inputs))


def test_the_split_lets_both_sides_finish_together():
    even = Rates(copy=1, read=0.5, multiply=1 / 64, token=4)
    assert [streamed_share(even, 1000, 0, tokens) for tokens in (32, 160, 1000)] == [0.5, 0.75, 1]
    # The CPU idles while the tokens travel, and the link does not.
    assert streamed_share(even, 1000, 30, 32) == 11 / 16
    assert streamed_share(even._replace(copy=20), 1000, 0, 32) == 0
    assert streamed_share(even._replace(copy=1.03), 1000, 0, 32) == 0.5


@pytest.mark.parametrize("share", [True, -0.1, 2, "all", None, float("nan")])
def test_a_bad_share_is_named(share):
    with pytest.raises(ValueError, match="stream_experts"):
        check_share(share)


def test_experts_that_the_gpu_cannot_run_stay_on_the_cpu(monkeypatch):
    monkeypatch.setattr("moekit.kernels.gpu_experts._backends.BACKENDS", {})
    layer, inputs = CpuLayer(suite.make_layer(), suite.ALL), TestInterpreted().batch(12)
    with pytest.warns(RuntimeWarning, match="not be streamed.*cannot run these experts"):
        y = Offload([layer], 1).run(0, *inputs)
    assert torch.equal(y, suite.on_cpu(layer, *inputs))


def test_a_mapped_model_that_does_not_fit_stays_on_the_cpu(tmp_path, monkeypatch):
    suite.make_layer().save(tmp_path / "layer")
    layer = CpuLayer(suite.CpuExperts.load(tmp_path / "layer", mmap=True), suite.ALL)
    monkeypatch.setattr(_locking, "available_memory", lambda: layer.experts.nbytes)
    inputs = TestInterpreted().batch(12)
    with pytest.warns(RuntimeWarning, match="not be streamed.*do not fit in memory"):
        y = Offload([layer], 1).run(0, *inputs)
    assert torch.equal(y, suite.on_cpu(layer, *inputs))
