"""The GPU's paths, on a GPU."""

import concurrent.futures

import pytest
import torch

from moekit.golden import sparse_kv as golden
from moekit.golden.compare import EXACT, assert_close
from moekit.kernels import choose_blocks, select_kv, selected_attention
from moekit.kernels.sparse_kv._selection import Selection
from moekit.kernels.sparse_kv.hopper import _launch as _hopper
from tests.sparse_kv import problems, suites

pytestmark = pytest.mark.gpu
needs_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0),
    reason="needs a GPU of compute capability 9.0",
)
MLA = {"rank": 512, "rope": 64}


class TestGather(suites.GatherSuite):
    device = "cuda"

    def test_offsets_beyond_32_bits(self):
        """Both the cache and `k` have more than 2**31 elements."""
        problem = problems.draw("cuda", lengths=[640], slots=16, block_len=64, **MLA)
        expected = select_kv(*problem.tensors, **problem.options)[0]
        _move_to_the_end_of_a_huge_cache(problem)
        queries = 2**31 // expected.numel() + 2
        problem.topk = problem.topk.expand(1, queries, -1)
        problem.num_blocks = problem.num_blocks.expand(1, queries)
        k = select_kv(*problem.tensors, **problem.options)[0]
        assert torch.equal(k[-len(expected) :], expected)


def _move_to_the_end_of_a_huge_cache(problem):
    skipped = 2**31 // 512
    for name in ("kv_cache", "rope_cache"):
        small = getattr(problem, name)
        huge = small.new_empty((skipped + len(small), small.shape[1]))
        huge[skipped:] = small
        setattr(problem, name, huge)
    problem.block_table += skipped // problem.options["page_size"]


class FusedSuite(suites.AttentionSuite):
    device = "cuda"

    @pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
    @pytest.mark.parametrize(("batch", "heads"), [(1, 16), (3, 128), (32, 16), (70, 128)])
    def test_mla_decode(self, dtype, batch, heads):
        sizes = {"slots": 16, "block_len": 64, "page_size": 128, **MLA}
        self.check(self.draw(lengths=[1500, 700, 1111], batch=batch, dtype=dtype, **sizes), heads)

    def test_offsets_beyond_32_bits(self):
        problem = self.draw(**MLA)
        expected = self.check(problem)
        _move_to_the_end_of_a_huge_cache(problem)
        assert torch.equal(self.attend(problem.query(16), problem), expected)

    def test_the_same_bits_every_time(self):
        problem = self.draw(lengths=[1500, 700], batch=40, slots=16, block_len=64, **MLA)
        q = problem.query(128)
        first, *others = (self.attend(q, problem) for _ in range(20))
        assert all(torch.equal(first, other) for other in others)

    @pytest.mark.parametrize("slots", [6, 200])
    def test_a_graph_replays_with_new_inputs(self, slots):
        problem, other = (self.draw(seed, lengths=[3300, 90], slots=slots) for seed in (1, 2))
        q = problem.query(16)
        self.attend(q, problem)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = self.attend(q, problem)
        other.seq_lens -= 7
        for old, new in zip([q, *problem.tensors], [-q, *other.tensors], strict=True):
            old.copy_(new)
        graph.replay()
        other.check_attention(out, q)

    def test_from_a_new_thread(self):
        problem = self.draw()
        q = problem.query(16)
        with concurrent.futures.ThreadPoolExecutor(1) as executor:
            problem.check_attention(executor.submit(self.attend, q, problem).result(), q)


class TestTritonAttention(FusedSuite):
    backend = "triton"

    @pytest.mark.parametrize(("rank", "rope"), [(128, 0), (1024, 256)])
    def test_other_widths(self, rank, rope):
        self.check(self.draw(rank=rank, rope=rope), heads=64)


@needs_hopper
class TestHopperAttention(FusedSuite):
    backend = "hopper"
    sizes = MLA

    def adapt_to_case(self, case, problem):
        if case == "odd_sizes":
            with pytest.raises(ValueError, match="hopper back end needs rank 512"):
                self.check(problem)
            self.backend = None

    @pytest.mark.parametrize("block_len", [8, 32, 64, 192])
    @pytest.mark.parametrize(
        "plan",
        [(1, 1), (2, 1), (3, 1, 32), (7, 1), (1, 1, 16), (8, 1, 16), (3, 2, 16), (1, 5), (4, 9)],
        ids=str,
    )
    def test_every_way_to_split(self, plan, block_len):
        sizes = {"block_len": block_len, "page_size": 64, "slots": 960 // block_len}
        problem = self.draw(lengths=[1900, 333], queries=2, kv_heads=2, holes=True, **sizes)
        q = problem.query(2 * 72)
        selection = Selection(*problem.tensors, *problem.options.values())
        out = _hopper.attend(q, selection, 0.1, _hopper.Plan(*plan))
        problem.check_attention(out, q, scale=0.1)

    def test_more_segments_than_a_cluster_can_list(self):
        self.check(self.draw(lengths=[20000], slots=1300, block_len=8))


class TestTorchAttention(suites.AttentionSuite):
    device, backend = "cuda", "torch"


class TestChoose(suites.ChooseSuite):
    device = "cuda"

    @pytest.mark.parametrize(("blocks", "count"), [(16384, 64), (20000, 5), (200, 100)])
    def test_at_and_beyond_the_kernels_limits(self, blocks, count):
        self.test_equals_the_reference_with_many_ties(torch.float32, blocks, count, 1, 2)


@pytest.mark.parametrize("case", problems.FULL_CASES)
def test_full_size(case):
    problem, files = problems.from_golden(case, "cuda")
    results = select_kv(*problem.tensors, **problem.options)
    for name, result in zip(golden.cases.OUTPUTS, results, strict=True):
        assert_close(result, files[name], EXACT, name=name)
    q = problem.query(128)
    problem.check_attention(selected_attention(q, *problem.tensors, **problem.options), q)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_decode_step_never_waits_for_the_device(compiled):
    problem = problems.draw("cuda", **MLA)
    q, scores = problem.query(16), torch.randn(2, 1, 10, device="cuda")

    def step():
        topk = choose_blocks(scores, problem.num_blocks, 3, front=1, near=2)
        tensors = [topk, *problem.tensors[1:]]
        out = selected_attention(q, *tensors, **problem.options)
        return topk, out, select_kv(*tensors, **problem.options)

    step = torch.compile(step, fullgraph=True) if compiled else step
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        problem.topk, out, gathered = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    problem.check_attention(out, q)
    problem.check_gather(gathered)


def test_tensors_on_two_devices_are_refused():
    problem = problems.draw("cuda")
    problem.seq_lens = problem.seq_lens.cpu()
    with pytest.raises(ValueError, match="seq_lens is on cpu"):
        select_kv(*problem.tensors, **problem.options)
