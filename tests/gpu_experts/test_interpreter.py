"""The Triton back end's index arithmetic, in the interpreter. That is slow, so layers are tiny."""

import os

import pytest
import torch

from moekit.tools.verify.shared import triton_adapter
from tests.gpu_experts import suites

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="the kernels run on the GPU instead"
)
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class TestTriton(suites.Runs):
    device, backend = "cpu", "triton"

    @pytest.fixture(autouse=True)
    def _adapt(self):
        triton_adapter.load()

    def rounds_tokens_to(self, format):
        return None if format in ("int8", "int4") else "x"

    # Rows of 160 end within a block of columns, and are rotated in two windows.
    @pytest.mark.parametrize(
        ("stored", "dtype"),
        [
            *[("fp8", BF16), ("int8", BF16), ("int4", FP16), ("bf16", FP16), ("mxfp4", BF16)],
            *[
                ("symmetric", FP16),
                ("wide", FP16),
                ("offset", BF16),
                ("zero", BF16),
                ("q4_k", FP32),
            ],
        ],
    )
    def test_sorted_tokens(self, stored, dtype):
        problem = self.problem(stored, 1, 160, 32, biases=True)
        self.check(problem, *problem.inputs(3, 2, dtype, holes=True))

    @pytest.mark.parametrize(("stored", "dtype"), [("int8", BF16), ("int4", FP16)])
    def test_rows_too_long_for_one_scale_are_not_rounded(self, stored, dtype, monkeypatch):
        from moekit.kernels.gpu_experts.triton import _tiles

        monkeypatch.setattr(_tiles, "MAX_ROTATED", 0)
        problem = self.problem(stored, 1, 64, 32)
        inputs = problem.inputs(2, 1, dtype)
        problem.assert_right(self.run(problem, *inputs), *inputs, tokens="x")

    def test_float32_activations_are_reordered_within_their_own_token(self):
        problem = self.problem("fp8", 1, 64, 32)
        self.check(problem, *problem.inputs(3, 1, FP32))

    @pytest.mark.parametrize(
        ("stored", "dtype", "activation"), [("fp8", FP16, "gpt_oss"), ("int4", BF16, "relu2")]
    )
    def test_one_token(self, stored, dtype, activation):
        problem = self.problem(stored, 2, 150, 20, activation=activation, biases=True)
        x, _, weights = problem.inputs(1, 3, dtype)
        self.check(problem, x, torch.tensor([[1, 2, 0]]), weights)


@pytest.mark.parametrize("counts", [[0, 1, 0], [8, 0, 9, 16, 1], [30, 0, 0]])
def test_the_sort_gives_each_routed_slot_one_place_in_a_tile_of_its_expert(counts):
    from moekit.kernels.gpu_experts.triton import _rows

    triton_adapter.load()
    experts = len(counts)
    ids = torch.arange(-1, experts + 1).repeat_interleave(torch.tensor([5, *counts, 6]))
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]
    tiles = torch.full((min(len(ids), len(ids) // 8 + experts) + 1, 9), 99, dtype=torch.int32)
    _rows.prepare_kernel[(experts,)](
        *(None, None, None, None, ids, tiles, 0, len(ids), experts, 3),
        **dict.fromkeys(["WIDTH", "PADDED", "STEPS", "OWNED", "RUN", "ROWS"]),
        BLOCK=16,
    )
    assert (tiles[-1] == 99).all()
    slots, owners = tiles[:-1, :8], tiles[:-1, 8]
    assert (owners < experts).all() and (slots[owners < 0] == -1).all()
    for expert, count in enumerate(counts):
        wanted = (ids == expert).nonzero().flatten().tolist() + [-1] * (-count % 8)
        assert slots[owners == expert].flatten().tolist() == wanted
