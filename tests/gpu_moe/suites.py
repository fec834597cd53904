"""Test bodies that run on every back end and device. The test files subclass them."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moekit.golden import loader
from moekit.golden.compare import EXACT, assert_close
from moekit.golden.gpu_moe import CASES, sort_slots, tolerance, with_gradients
from moekit.kernels import dispatch, moe_experts
from tests.gpu_moe import layers
from tests.gpu_moe.layers import assert_right, assert_same_bits, infer, random_layer, train


class ExpertsSuite:
    device = "cpu"
    backend = None
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    repeats = 20

    @property
    def dtype(self):
        return self.dtypes[0]

    def dtypes_for(self, case):
        return self.dtypes

    def tensors(self, arrays):
        return layers.to_tensors(arrays, self.device, self.dtype)

    def check(self, arrays):
        return layers.check(arrays, self.device, self.dtype, backend=self.backend)

    @pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
    def test_goldens(self, case):
        golden = loader.load("gpu_moe", case.name).tensors
        options = {"activation": case.params["activation"], "backend": self.backend}
        if self.backend == "hopper" and case.name == "ragged":
            with pytest.raises(ValueError, match="multiple of 8"):
                infer(self.tensors(golden), **options)
            return
        for dtype in self.dtypes_for(case):
            tensors = layers.to_tensors(golden, self.device, dtype)
            results = train(tensors, **options)
            assert set(results) == {name for name in golden if name == "y" or name[:2] == "d_"}
            assert_right(results, golden, dtype)
            assert torch.equal(infer(tensors, **options), results["y"])

    @pytest.mark.parametrize(("tokens", "experts"), [(0, 3), (1, 3), (31, 3), (33, 3), (45, 60)])
    def test_small_and_odd_counts(self, tokens, experts):
        self.check(random_layer(tokens, experts, 3, 64, 64))

    def test_no_slot_names_an_expert(self):
        arrays = random_layer(5, 3, 2, 64, 64)
        arrays["expert_ids"][:] = [-1, 3]
        assert not any(result.any() for result in self.check(arrays).values())

    def test_an_idle_expert_gets_a_gradient_of_zero(self):
        arrays = random_layer(33, 3, 2, 64, 64)
        arrays["expert_ids"][arrays["expert_ids"] == 1] = 2
        sizes = [2**power for power in range(8, 20)] * 8
        poison = [torch.full((size,), torch.nan, device=self.device) for size in sizes]
        del poison
        results = self.check(arrays)
        assert not results["d_gate_up"][1].any()
        assert not results["d_down"][1].any()

    def test_a_nan_token_reaches_only_its_row_and_its_experts(self):
        tensors = self.tensors(random_layer(33, 3, 1, 64, 64))
        clean = train(tensors, backend=self.backend)
        token = int(tensors["expert_ids"][:, 0].eq(1).nonzero()[0])
        tensors["x"][token] = torch.nan
        results = train(tensors, backend=self.backend)
        for name, result in results.items():
            hit = 1 if name in ("d_gate_up", "d_down") else token
            others = torch.arange(len(result)) != hit
            assert result[hit].isnan().all(), name
            assert torch.equal(result[others], clean[name][others]), name

    def test_strided_arguments_and_the_gradient_of_a_sum(self):
        arrays = random_layer(33, 3, 2, 64, 64, biases=True)
        arrays["dy"][:] = 1
        tensors = {name: t.mT.contiguous().mT for name, t in self.tensors(arrays).items()}
        tensors["dy"] = tensors["dy"][:1, :1].expand(33, 64)
        assert_right(train(tensors, backend=self.backend), with_gradients(**arrays), self.dtype)

    def test_unaligned_arguments_and_int32_ids(self):
        arrays = random_layer(33, 3, 2, 64, 64, biases=True)
        arrays["expert_ids"] = arrays["expert_ids"].astype(np.int32)
        tensors = {
            name: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)
            for name, t in self.tensors(arrays).items()
        }
        assert_right(train(tensors, backend=self.backend), with_gradients(**arrays), self.dtype)

    def test_leading_axes_and_16_bit_routing_weights(self):
        arrays = random_layer(12, 3, 2, 64, 64)
        tensors = self.tensors(arrays)
        tensors["routing_weights"] = arrays["routing_weights"] = tensors["routing_weights"].half()
        for name in ("x", "dy", "expert_ids", "routing_weights"):
            tensors[name] = tensors[name].unflatten(0, (3, 4))
        results = train(tensors, wanted=("x", "routing_weights"), backend=self.backend)
        assert results["y"].shape == (3, 4, 64)
        results["d_routing_weights"] = results["d_routing_weights"].float()
        flat = {name: result.flatten(0, 1) for name, result in results.items()}
        assert_right(flat, with_gradients(**arrays), self.dtype)

    def test_each_gradient_alone(self):
        tensors = self.tensors(random_layer(9, 3, 2, 64, 64, biases=True))
        everything = train(tensors, backend=self.backend)
        for name in layers.DIFFERENTIABLE:
            assert_same_bits(train(tensors, wanted=[name], backend=self.backend), everything)

    def test_repeats_give_the_same_bits(self):
        tensors = self.tensors(random_layer(45, 3, 3, 64, 64, biases=True))
        first = train(tensors, backend=self.backend)
        for _ in range(self.repeats):
            assert_same_bits(train(tensors, backend=self.backend), first)

    def test_autocast_computes_in_16_bits_and_gives_float32_gradients(self):
        arrays = random_layer(33, 3, 2, 64, 64, biases=True)
        with torch.autocast(self.device, self.dtype):
            results = train(
                layers.to_tensors(arrays, self.device, torch.float32), backend=self.backend
            )
        assert_right(results, with_gradients(**arrays), self.dtype, stored_as=torch.float32)
        assert torch.equal(results["y"], infer(self.tensors(arrays), backend=self.backend).float())

    def test_saves_only_inputs_pre_activations_and_routing(self):
        tensors = self.tensors(random_layer(33, 3, 2, 64, 64))
        saved = {}

        def note(tensor):
            saved[tensor.data_ptr()] = tensor.nbytes
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            train(tensors, backend=self.backend)
        inputs = {tensor.data_ptr() for tensor in tensors.values()}
        routing, pre = sorted(size for address, size in saved.items() if address not in inputs)
        assert pre == 33 * 2 * 128 * self.dtype.itemsize
        assert routing < 16 * 33 * 2

    def test_checkpointing(self):
        tensors = self.tensors(random_layer(33, 3, 2, 64, 64))

        def checkpointed(**arguments):
            return checkpoint(moe_experts, **arguments, use_reentrant=False)

        expected = train(tensors, backend=self.backend)
        assert_same_bits(train(tensors, checkpointed, backend=self.backend), expected)


class DispatchSuite:
    device = "cpu"

    def ids(self, tokens, top_k, experts, dtype=torch.int64):
        generator = torch.Generator().manual_seed(tokens)
        ids = torch.randint(-1, experts + 1, (tokens, top_k), generator=generator, dtype=dtype)
        return ids.to(self.device)

    @pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
    @pytest.mark.parametrize(
        ("tokens", "top_k", "experts"),
        [
            *[(0, 2, 3), (1, 1, 1), (31, 1, 3), (33, 3, 60), (4096, 1, 31), (4097, 1, 32)],
            *[(8192, 8, 128), (100_001, 3, 5), (3000, 3, 4000), (3000, 3, 4001)],
        ],
    )
    def test_plan(self, tokens, top_k, experts, dtype):
        ids = self.ids(tokens, top_k, experts, dtype)
        plan = dispatch(ids, experts)
        for name, expected in sort_slots(ids, experts).items():
            assert_close(getattr(plan, name), expected, EXACT, name=name)

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
    @pytest.mark.parametrize(("top_k", "width"), [(1, 64), (3, 67), (9, 520)])
    def test_gather_and_combine_with_gradients(self, top_k, width, dtype):
        torch.manual_seed(0)
        ids = self.ids(45, top_k, 5)
        plan, real = dispatch(ids, 5), ((ids >= 0) & (ids < 5))[..., None]
        x, dy = torch.randn(2, 45, width, dtype=dtype, device=self.device)
        rows, d_rows = torch.randn(2, 45 * top_k, width, dtype=dtype, device=self.device)
        weights = torch.rand(ids.shape, device=self.device).where(real[..., 0], torch.nan)
        rows[int(plan.offsets[-1]) :] = torch.nan

        def by_token(matrix):
            return matrix.detach().double()[plan.inverse].view(45, top_k, width).where(real, 0)

        def by_row(values):
            return values.detach().where(real, 0).flatten(0, 1)[plan.order]

        gathered = plan.gather(x.requires_grad_())
        assert_close(gathered, by_row(x[:, None]), EXACT)
        y = plan.combine(rows.requires_grad_(), weights.requires_grad_())
        torch.autograd.backward([gathered, y], [d_rows, dy])
        scales = weights.detach().double().nan_to_num()[..., None]
        wide = tolerance("y", dtype)
        assert_close(x.grad, by_token(d_rows).sum(1), wide, dtype=dtype)
        assert_close(y, (by_token(rows) * scales).sum(1), wide, dtype=dtype)
        assert_close(rows.grad, by_row(dy[:, None] * scales), wide, dtype=dtype)
        dots, narrow = (by_token(rows) * dy[:, None]).sum(-1), tolerance("d_weights", "float32")
        assert_close(weights.grad, dots, narrow, dtype=torch.float32)

    def test_no_tokens(self):
        plan = dispatch(self.ids(0, 2, 3), 3)
        assert plan.combine(plan.gather(torch.ones(0, 8, device=self.device))).shape == (0, 8)

    def test_compiles_whole(self):
        def round_trip(x, ids, weights):
            plan = dispatch(ids, 5)
            return plan.combine(plan.gather(x), weights), plan.counts

        ids = self.ids(12, 3, 5).view(3, 4, 3)
        x = torch.randn(3, 4, 16, device=self.device, requires_grad=True)
        weights = torch.rand(3, 4, 3, device=self.device, requires_grad=True)
        results = []
        for function in (
            round_trip,
            torch.compile(round_trip, fullgraph=True, backend="aot_eager"),
        ):
            y, counts = function(x, ids, weights)
            results.append([y, counts, *torch.autograd.grad(y.sum(), (x, weights))])
        assert all(map(torch.equal, *results))
