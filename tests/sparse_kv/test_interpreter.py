"""The Triton kernels in Triton's interpreter, so that a machine with no GPU tests them too."""

import os

import pytest
import torch

from moekit.kernels.sparse_kv import _api
from moekit.kernels.sparse_kv._selection import Selection
from moekit.tools.verify.shared import triton_adapter
from tests.sparse_kv import suites

interpreter = pytest.importorskip("triton.runtime.interpreter")
pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="test_gpu.py runs these kernels compiled"
)

from moekit.kernels.sparse_kv.triton import _choose, _gather  # noqa: E402


@pytest.fixture(autouse=True)
def loop_bounds_from_tensors():
    triton_adapter.patch_loop_bounds(interpreter)


class TestGather(suites.GatherSuite):
    @pytest.fixture(autouse=True)
    def fewer_programs(self, monkeypatch):
        """The interpreter's time goes by programs, not by bytes."""
        monkeypatch.setattr(_gather, "_PROGRAM_ELEMENTS", 16 * 512)

    def gather(self, problem, out=None):
        selection = Selection(*problem.tensors, *problem.options.values())
        results = _api._outputs(selection, out, with_positions=True)
        _gather.gather(selection, *results)
        return results


class TestAttention(suites.AttentionSuite):
    backend = "triton"

    def adapt_to_case(self, case, problem):
        # The interpreter cannot multiply bf16.
        if problem.kv_cache.dtype == torch.bfloat16:
            problem.kv_cache, problem.rope_cache = (
                problem.kv_cache.half(),
                problem.rope_cache.half(),
            )


class TestChoose(suites.ChooseSuite):
    def choose(self, *arguments):
        return _choose.choose(*arguments)
