"""The tests that every back end must pass. A subclass names the back end and the device."""

import numpy as np
import pytest
import torch

from moekit.golden import loader
from moekit.golden.compare import assert_close
from moekit.golden.cpu_moe import layer_tolerance as cpu_tolerance
from moekit.golden.gpu_experts import CASES, cases, layer_tolerance
from moekit.golden.loader import to_torch
from moekit.kernels import GpuExperts
from moekit.kernels.gpu_experts import Fp8Blocks, _backends
from tests.gpu_experts import layers
from tests.gpu_experts.layers import STORED, Problem, assert_same_bits

BF16, FP16 = torch.bfloat16, torch.float16
# One of each family of kernels.
FAMILIES = ["fp8", "int8", "int4", "mxfp4"]
each_family = pytest.mark.parametrize("stored", FAMILIES)
fp8_and_int4 = pytest.mark.parametrize("stored", ["fp8", "int4"])


class Runs:
    device, backend, dtype = "cuda", None, BF16
    # One token, a few rows for each expert, and several tiles for each.
    token_counts = (1, 21, 700)
    # Whether it may decline sizes that real models do not have, and the format bf16.
    may_decline = True

    def rounds_tokens_to(self, format):
        """The `tokens` of `layer_tolerance`."""
        return None

    def problem(self, stored, *sizes, **params):
        return layers.random_problem(stored, self.device, *sizes, **params)

    def run(self, problem, *inputs, **options):
        return problem.layer.with_backend(self.backend)(*inputs, **options)

    def check(self, problem, *inputs):
        y = self.run(problem, *inputs)
        problem.assert_right(y, *inputs, tokens=self.rounds_tokens_to(problem.layer.format))
        return y

    def each_call(self, problem, top_k=3, dtype=None, **options):
        for tokens in self.token_counts:
            yield problem.inputs(tokens, top_k, dtype or self.dtype, **options)

    def check_each(self, problem, *arguments, **options):
        for inputs in self.each_call(problem, *arguments, **options):
            self.check(problem, *inputs)

    def skip_if_declined(self, problem):
        try:
            x = problem.inputs(1, dtype=self.dtype)[0]
            _backends.choose(self.backend, problem.layer._weights, x)
        except ValueError as error:
            if not self.may_decline:
                raise
            pytest.skip(str(error))


class GoldenSuite(Runs):
    @pytest.mark.parametrize("case", [case.name for case in CASES])
    def test_golden(self, case):
        golden = loader.load("gpu_experts", case)
        format, table, arrays = golden.params["format"], golden.params["table"], golden.tensors
        layer = layers.layer_of(arrays, format, table, device=self.device)
        x, ids, weights = (
            to_torch(arrays[name]).to(self.device)
            for name in ("x", "expert_ids", "routing_weights")
        )
        y = self.check(Problem(layer, layers.biases_of(arrays)), x.to(self.dtype), ids, weights)
        if (down := format.split("+")[-1]) in ("int8", "int4"):
            tolerance = cpu_tolerance(down, self.dtype, against="original")
        else:
            tolerance = layer_tolerance(format, self.dtype, tokens=self.rounds_tokens_to(format))
            stored = cases.stored_weights(arrays, format, table)(1)
            for held, expected in zip(layer.dequantize(1), stored, strict=True):
                assert_same_bits(held, expected.astype(np.float32))
        assert_close(y, golden["y"], tolerance, dtype=self.dtype)


class ExpertsSuite(GoldenSuite):
    @pytest.mark.parametrize("stored", STORED)
    def test_formats(self, stored):
        problem = self.problem(stored)
        if stored == "bf16":
            self.skip_if_declined(problem)
        self.check_each(problem)

    @pytest.mark.parametrize("stored", [*FAMILIES, "q4_0", "offset", "zero_bf", "q4_k"])
    def test_float16_with_narrow_ids_and_weights(self, stored):
        problem = self.problem(stored)
        for x, ids, weights in self.each_call(problem, dtype=FP16):
            self.check(problem, x, ids.int(), weights.half())

    @fp8_and_int4
    @pytest.mark.parametrize(
        ("activation", "gain"),
        [
            ("gelu", 1.0),
            ("gelu_tanh", 1.0),
            ("gpt_oss", 4.0),
            ("silu(limit=6,gate_limit=5)", 3.0),
            ("silu(scale=1.5,up_offset=0.5,gate_cap=4,up_cap=6)", 2.0),
            ("relu2", 1.0),
        ],
    )
    def test_activations_with_biases(self, stored, activation, gain):
        self.check_each(self.problem(stored, activation=activation, gain=gain, biases=True))

    @pytest.mark.parametrize("activation", ["gpt_oss", "relu2"])
    def test_sides_like_gpt_oss_s(self, activation):
        """They are multiples of 64 but not of 128, with two windows of the rotation."""
        for stored in FAMILIES:
            self.check_each(self.problem(stored, 4, 320, 192, activation=activation, biases=True))

    @pytest.mark.parametrize(
        ("stored", "hidden", "width"),
        [(stored, 96, 160) for stored in [*FAMILIES, "zero", "q4_k"]]
        + [(stored, 203, 97) for stored in ["fp8", "int8", "int4", "bf16"]]
        + [(stored, 136, 72) for stored in ["fp8", "int4"]],
    )
    def test_odd_sizes(self, stored, hidden, width):
        problem = self.problem(stored, 3, hidden, width, biases=True)
        self.skip_if_declined(problem)
        self.check_each(problem)

    @each_family
    def test_skipped_ids_give_nothing_whatever_their_weight(self, stored):
        problem = self.problem(stored, biases=True)
        for x, ids, weights in self.each_call(problem, holes=True):
            ids[0], weights[0] = torch.tensor([2, -7, 2**32]), torch.tensor([1, torch.nan, 1])
            self.check(problem, x, ids, weights)
            out = torch.full_like(x, torch.nan)
            assert not self.run(problem, x, torch.full_like(ids, -1), weights, out=out).any()

    @fp8_and_int4
    @pytest.mark.parametrize("top_k", [1, 10])
    def test_every_id_is_the_same(self, stored, top_k):
        problem = self.problem(stored)
        for x, ids, weights in self.each_call(problem, top_k):
            self.check(problem, x, ids.fill_(5), weights)

    @fp8_and_int4
    def test_out_and_accumulate(self, stored):
        problem = self.problem(stored)
        for inputs in self.each_call(problem):
            y, x = self.run(problem, *inputs), inputs[0]
            fenced = x.new_full((len(x) + 2, x.shape[1]), 7)
            assert_same_bits(self.run(problem, *inputs, out=fenced[1:-1].fill_(torch.nan)), y)
            assert (fenced[[0, -1]] == 7).all()
            assert_same_bits(self.run(problem, *inputs, out=x.clone(), accumulate=True), x + y)
            assert_same_bits(self.run(problem, *inputs, out=x), y)
        assert self.run(problem, *problem.inputs(0, dtype=self.dtype)).shape == (0, x.shape[1])

    @each_family
    def test_a_bad_token_spoils_only_itself(self, stored):
        problem = self.problem(stored)
        for x, ids, weights in list(self.each_call(problem))[1:]:
            expected = self.run(problem, x, ids, weights)
            x[2, 5], x[9, -1], x[17] = torch.nan, torch.inf, x[17] * 3e3
            y = self.run(problem, x, ids, weights)
            assert not y[[2, 9]].isfinite().any()
            others = [token for token in range(len(x)) if token not in (2, 9, 17)]
            assert_same_bits(y[others], expected[others])

    @each_family
    @pytest.mark.parametrize("factor", [0, 2.0**-12, 2.0**9])
    def test_tokens_whose_activations_are_outside_float16(self, stored, factor):
        problem = self.problem(stored)
        for x, ids, weights in self.each_call(problem, dtype=BF16):
            self.check(problem, x * factor, ids, weights)

    @each_family
    def test_outlier_channels(self, stored):
        problem = self.problem(stored)
        for x, ids, weights in self.each_call(problem):
            x[:, 7::128] *= 10
            self.check(problem, x, ids, weights)

    def test_fp8_needs_no_allowance_where_e4m3_holds_the_tokens(self):
        """Each token picks one column, whose activations are powers of two."""
        generator, (experts, hidden, width) = torch.Generator().manual_seed(0), (2, 384, 256)

        def powers(lowest, highest, *shape):
            return 2.0 ** torch.randint(lowest, highest + 1, shape, generator=generator)

        def matrix(values, scales):
            return Fp8Blocks(values.to(torch.float8_e4m3fn), scales)

        downs = layers.triples_of(layers.random_arrays("fp8", experts), *STORED["fp8"])
        signs = torch.randn(width, hidden, generator=generator).sign()
        # SiLU leaves 32 and more as they are.
        triples = [
            (
                matrix(powers(5, 6, width, hidden), powers(0, 1, 2, 3)),
                matrix(powers(-2, 1, width, hidden) * signs, powers(-8, -6, 2, 3)),
                down,
            )
            for *_, down in downs
        ]
        problem = Problem(GpuExperts.from_experts(triples, experts, device=self.device))
        for x, ids, weights in self.each_call(problem, 2, BF16):
            columns = torch.arange(len(x), device=self.device) * 131 % hidden
            x = torch.eye(hidden, dtype=BF16, device=self.device)[columns]
            problem.assert_right(self.run(problem, x, ids, weights), x, ids, weights, tokens="x")


class GpuSuite(ExpertsSuite):
    @pytest.mark.parametrize("stored", [*FAMILIES, "q4_k"])
    def test_a_real_size_gives_the_same_bits_each_time(self, stored):
        problem = self.problem(stored, 3, 2048, 768)
        for tokens in 1, 8, 90, 3000:
            inputs = problem.inputs(tokens, 2)
            first = self.check(problem, *inputs)
            assert all(self.run(problem, *inputs).equal(first) for _ in range(10))

    @fp8_and_int4
    def test_long_rows(self, stored):
        self.check_each(self.problem(stored, 2, 7168, 128), 2)
        self.check_each(self.problem(stored, 2, 128, 14336), 2)

    @fp8_and_int4
    def test_many_experts(self, stored):
        problem = self.problem(stored, 300, 128, 128)
        for tokens in 1, 4, 50, 2500:
            self.check(problem, *problem.inputs(tokens, 8, holes=True))

    @each_family
    @pytest.mark.parametrize("busiest", [0, 2200])
    def test_row_counts_round_every_tile_edge(self, stored, busiest):
        edges = (8, 16, 32, 64, 128, 192, 256) if busiest else (8, 16, 32)
        counts = [0, 1, busiest, *(edge + step for edge in edges for step in (-1, 0, 1))]
        problem = self.problem(stored, len(counts), 128, 128)
        x, ids, weights = problem.inputs(sum(counts), 1)
        chosen = np.random.RandomState(0).permutation(np.repeat(range(len(counts)), counts))
        self.check(problem, x, torch.from_numpy(chosen).to(ids)[:, None], weights)

    @each_family
    def test_no_host_sync(self, stored):
        problem = self.problem(stored)
        for inputs in self.each_call(problem):
            expected = self.run(problem, *inputs)  # Loading a kernel may wait.
            torch.cuda.set_sync_debug_mode("error")
            try:
                y = self.run(problem, *inputs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert_same_bits(y, expected)

    @each_family
    def test_a_cuda_graph_follows_new_routing(self, stored):
        problem = self.problem(stored)
        for inputs in self.each_call(problem):
            self.run(problem, *inputs)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                y = self.run(problem, *inputs)
            for seed in 1, 2:
                fresh = problem.inputs(len(y), holes=True, seed=seed)
                for tensor, values in zip(inputs, fresh, strict=True):
                    tensor.copy_(values)
                graph.replay()
                assert_same_bits(y, self.run(problem, *fresh))

    @fp8_and_int4
    def test_two_streams_at_once(self, stored):
        problem = self.problem(stored)
        for tokens in self.token_counts:
            calls = [problem.inputs(tokens, seed=seed) for seed in (1, 2)]
            expected = [self.run(problem, *inputs) for inputs in calls]
            torch.cuda.synchronize()
            results = []
            for x, *routing in calls:
                with torch.cuda.stream(torch.cuda.Stream()):
                    late = torch.zeros_like(x)
                    torch.cuda._sleep(5_000_000)
                    results.append([self.run(problem, late.copy_(x), *routing) for _ in range(8)])
            torch.cuda.synchronize()
            for ys, wanted in zip(results, expected, strict=True):
                assert all(y.equal(wanted) for y in ys)

    def test_compiles_whole(self):
        problem = self.problem("int4")
        layer, inputs = problem.layer.with_backend(self.backend), problem.inputs(21)
        torch.compiler.reset()
        compiled = torch.compile(lambda *inputs: layer(*inputs), fullgraph=True)
        assert_same_bits(compiled(*inputs), layer(*inputs))
