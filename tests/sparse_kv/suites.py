"""Test bodies that every back end must pass. A subclass names the device and the back end."""

import numpy as np
import pytest
import torch

from moekit.golden import sparse_kv as golden
from moekit.golden.compare import EXACT, assert_close
from moekit.kernels import choose_blocks, select_kv, selected_attention
from tests.sparse_kv import problems


class GatherSuite:
    device = "cpu"

    def gather(self, problem, **options):
        return select_kv(*problem.tensors, **problem.options, return_positions=True, **options)

    @pytest.mark.parametrize("case", problems.SMALL_CASES)
    def test_equals_the_golden_files(self, case):
        problem, files = problems.from_golden(case, self.device)
        results = self.gather(problem)
        for name, result in zip(golden.cases.OUTPUTS, results, strict=False):
            assert_close(result, files[name], EXACT, name=name)
        problem.check_gather(results)

    @pytest.mark.parametrize("seed", range(4))
    def test_wrong_indices_read_nothing_outside_the_cache(self, seed):
        problem = problems.draw(self.device, seed, lengths=[150, 37, 90], batch=8, queries=2)
        problem.corrupt(seed)
        problem.embed_in_nan()
        results = self.gather(problem)
        assert results[0].any() and not results[0].isnan().any()
        problem.check_gather(results)

    def test_writes_all_of_the_buffers_and_nothing_else(self):
        problem, _ = problems.from_golden("odd_sizes", self.device)
        fresh = self.gather(problem)
        guarded = [result.new_full((result.numel() + 6,), 77) for result in fresh]
        out = [guard[3:-3].view_as(result) for guard, result in zip(guarded, fresh, strict=True)]
        results = self.gather(problem, out=out)
        assert all(result is buffer for result, buffer in zip(results, out, strict=True))
        problem.check_gather(results)
        assert all((guard[:3] == 77).all() and (guard[-3:] == 77).all() for guard in guarded)

    def test_copies_every_bit_pattern(self):
        problem = problems.draw(self.device, lengths=[1024], slots=64, front=64, near=0)
        bits = torch.arange(-(2**15), 2**15, device=self.device).short().view(1024, 64)
        problem.kv_cache = bits.view(torch.float16)
        v = self.gather(problem)[1]
        assert torch.equal(v.view(torch.int16).flatten().sort().values, bits.flatten())

    @pytest.mark.parametrize(
        "params",
        [
            {"rope": 0},
            {"slots": 3},
            {"slots": 5, "front": 0, "near": 0},
            {"block_len": 1, "page_size": 1, "slots": 40},
            {"block_len": 100, "page_size": 8},
            {"rank": 600, "rope": 520},
            {"lengths": [0, 0]},
        ],
        ids=str,
    )
    def test_edges_of_the_sizes(self, params):
        problem = problems.draw(self.device, **params)
        problem.check_gather(self.gather(problem))

    def test_empty_batch(self):
        problem = problems.draw(self.device)
        for name in ("topk", "num_blocks", "block_table", "seq_lens"):
            setattr(problem, name, getattr(problem, name)[:0])
        shapes = [tuple(result.shape) for result in self.gather(problem)]
        assert shapes == [(0, 80), (0, 64), (0, 1), (0,)]

    def test_strided_indices(self):
        problem = problems.draw(self.device, queries=2)
        for name in ("topk", "num_blocks", "block_table", "seq_lens"):
            tensor = getattr(problem, name)
            setattr(problem, name, torch.stack([tensor, tensor + 1], -1)[..., 0])
        problem.check_gather(self.gather(problem))


class AttentionSuite:
    device = "cpu"
    backend = None
    sizes = {}  # noqa: RUF012

    def draw(self, seed=0, **params):
        return problems.draw(self.device, seed, **(self.sizes | params))

    def attend(self, q, problem, **options):
        options = {"backend": self.backend, **problem.options, **options}
        return selected_attention(q, *problem.tensors, **options)

    def check(self, problem, heads=16, size=3.0, **options):
        q = problem.query(heads * problem.options["num_kv_heads"], size)
        out = self.attend(q, problem, **options)
        problem.check_attention(out, q, **options)
        return out

    def adapt_to_case(self, case, problem):
        pass

    @pytest.mark.parametrize("case", problems.SMALL_CASES)
    def test_golden_inputs(self, case):
        problem, _ = problems.from_golden(case, self.device)
        self.adapt_to_case(case, problem)
        assert self.check(problem).isfinite().all()

    @pytest.mark.parametrize("heads", [1, 9, 64, 65, 128])
    def test_head_counts(self, heads):
        self.check(self.draw(), heads)

    @pytest.mark.parametrize("seed", range(2))
    def test_wrong_indices_read_nothing_outside_the_cache(self, seed):
        problem = self.draw(seed, lengths=[150, 37, 90], batch=8, queries=2)
        problem.corrupt(seed)
        problem.embed_in_nan()
        out = self.check(problem)
        assert out.any() and out.isfinite().all()

    def test_a_block_named_twice_counts_once(self):
        problem = self.draw(lengths=[150], slots=8)
        problem.topk[0, 0] = torch.tensor([3, 0, 3, 9, 3])
        self.check(problem, size=0.0)

    def test_later_tokens_are_unseen_even_if_nan(self):
        problem = self.draw(lengths=[22], queries=3)
        page = int(problem.block_table[0, 0])
        problem.kv_cache[page * 32 + 21] = problem.rope_cache[page * 32 + 21] = torch.nan
        out = self.check(problem)
        assert out[0, :2].isfinite().all() and out[0, 2].isnan().all()

    def test_no_rows_give_zeros_and_one_row_gives_its_value(self):
        problem = self.draw(lengths=[1, 0], queries=2)
        out = self.check(problem)
        assert not out[1].any() and not out[0, 0].any()
        assert (out[0, 1] == problem.kv_cache[0]).all()

    def test_a_nan_query_spoils_only_its_own_head(self):
        problem = self.draw()
        q = problem.query(16)
        q[0, 0, 5, 3] = torch.nan
        problem.check_attention(self.attend(q, problem), q)

    @pytest.mark.parametrize("scale", [0.0, -0.1, 1.5])
    def test_scales(self, scale):
        """At 1.5, scores reach the hundreds, and their running maximum keeps rising."""
        self.check(self.draw(lengths=[500], batch=9, slots=16), scale=scale)

    def test_a_long_selection_of_one_sequence(self):
        self.check(self.draw(lengths=[2500], slots=90, holes=True))

    def test_strided_and_unaligned_queries(self):
        problem = self.draw(queries=2)
        q = problem.query(16)
        strided = q.transpose(0, 2).contiguous().transpose(0, 2)
        unaligned = q.new_empty(q.numel() + 1)[1:].view_as(q).copy_(q)
        for variant in (strided, unaligned):
            problem.check_attention(self.attend(variant, problem), q)


class ChooseSuite:
    device = "cpu"

    def choose(self, scores, num_blocks, count, front, near):
        return choose_blocks(scores, num_blocks, count, front=front, near=near)

    def test_by_hand(self):
        nan, inf = torch.nan, torch.inf
        scores = torch.tensor([9, -0.0, 5, nan, 0.0, 5, -inf, inf, -1, 9, 9, 9], device=self.device)
        num_blocks = torch.tensor([[11, 5, 2]], dtype=torch.int32, device=self.device)
        assert self.choose(scores.expand(1, 3, -1), num_blocks, 9, 1, 2).tolist() == [
            [[7, 2, 5, 1, 4, 8, 3, 6, -1], [2, 1, *[-1] * 7], [-1] * 9]
        ]

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
    @pytest.mark.parametrize(
        ("blocks", "count", "front", "near"), [(5, 13, 0, 0), (300, 13, 1, 2), (1500, 4, 2, 0)]
    )
    def test_equals_the_reference_with_many_ties(self, dtype, blocks, count, front, near):
        rng = np.random.RandomState(blocks)
        scores = torch.tensor(rng.randint(-20, 20, (2, 3, blocks)) / 3).to(self.device, dtype)
        visible = [[blocks, blocks // 2, 3], [2**31 - 1, -(2**31), 0]]
        num_blocks = torch.tensor(visible, dtype=torch.int32, device=self.device)
        expected = golden.choose_blocks(scores, num_blocks, count, front=front, near=near)
        assert_close(self.choose(scores, num_blocks, count, front, near), expected, EXACT)
