"""The CPU's paths."""

import pytest
import torch

from moekit.golden import sparse_kv as golden
from moekit.golden.compare import EXACT, assert_close
from moekit.kernels import CpuPool, choose_blocks, select_kv
from moekit.kernels.base.cpu import available_isas
from moekit.kernels.sparse_kv import _unfused
from tests.sparse_kv import problems, suites


class TestGather(suites.GatherSuite):
    @pytest.mark.parametrize("case", problems.FULL_CASES)
    def test_full_size(self, case):
        problem, files = problems.from_golden(case)
        results = select_kv(*problem.tensors, **problem.options)
        for name, result in zip(golden.cases.OUTPUTS, results, strict=True):
            assert_close(result, files[name], EXACT, name=name)

    @pytest.mark.parametrize("threads", [1, 3])
    @pytest.mark.parametrize(("rope", "offset"), [(64, 0), (64, 1), (60, 0)])
    def test_results_too_large_for_the_cache(self, threads, rope, offset):
        """Streaming stores need aligned rows; the others must fall back."""
        sizes = {"rank": 512, "rope": rope, "block_len": 40, "slots": 20, "kv_heads": 2}
        problem = problems.draw(lengths=[900, 333], holes=True, **sizes)
        out = [
            result.new_ones(result.numel() + offset)[offset:].view_as(result)
            for result in self.gather(problem)
        ]
        problem.check_gather(self.gather(problem, out=out, pool=CpuPool(threads)))


class TestAttention(suites.AttentionSuite):
    @pytest.fixture(autouse=True, params=available_isas())
    def isa(self, request, monkeypatch):
        monkeypatch.setenv("MOEKIT_ISA", request.param)

    @pytest.mark.parametrize("heads", [2, 40])
    def test_the_bits_do_not_depend_on_the_threads(self, heads):
        problem = self.draw(lengths=[2500], slots=90, holes=True)
        q = problem.query(heads)
        first, second = (self.attend(q, problem, backend="cpu", pool=CpuPool(n)) for n in (1, 3))
        assert torch.equal(first, second)
        problem.check_attention(first, q)


class TestTorchAttention(suites.AttentionSuite):
    backend = "torch"

    @pytest.mark.parametrize("queries_at_once", [1, 2, 7])
    def test_chunks_of_queries(self, monkeypatch, queries_at_once):
        monkeypatch.setattr(_unfused, "_CHUNK_ELEMENTS", queries_at_once * 96 * 80)
        self.check(self.draw(lengths=[150, 37, 66], queries=3))

    def test_autocast_changes_nothing(self):
        problem = self.draw()
        with torch.autocast("cpu"):
            self.check(problem)


class TestChoose(suites.ChooseSuite):
    @pytest.mark.parametrize(("blocks", "count"), [(0, 2), (4, 0)])
    def test_nothing_to_choose(self, blocks, count):
        num_blocks = torch.full((1, 1), 9, dtype=torch.int32)
        topk = choose_blocks(torch.ones(1, 1, blocks), num_blocks, count, front=0, near=0)
        assert topk.tolist() == [[[-1] * count]]
