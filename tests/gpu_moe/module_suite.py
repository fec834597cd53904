"""Tests of Router and MoE that run on every device."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from moekit.bench.peers.torch_moe import masked
from moekit.golden.compare import EXACT, assert_close
from moekit.golden.cpu_moe import expert_layer, stacked
from moekit.golden.gpu_moe import balancing_loss, route, tolerance
from moekit.kernels import MoE, Router

ROUTERS = {
    "softmax": {},
    "not_renormalized": {"renormalize": False},
    "topk_softmax": {"scoring": "topk_softmax", "renormalize": False},
    "sigmoid": {"scoring": "sigmoid", "renormalize": False},
    "deepseek": {"scoring": "sigmoid", "num_groups": 4, "top_groups": 2, "scale": 2.5},
}
every_router = pytest.mark.parametrize("options", ROUTERS.values(), ids=ROUTERS)


def gradients(layer, function, x):
    layer.zero_grad()
    y, aux_loss = function(x, return_aux_loss=True)
    (y.float().square().mean() + aux_loss).backward()
    return [parameter.grad.clone() for parameter in layer.parameters()]


class ModuleSuite:
    device = "cpu"
    dtype = torch.float32
    process_group = "gloo"
    compiler = "aot_eager"

    @pytest.fixture(autouse=True)
    def _seed(self):
        torch.manual_seed(0)

    def layer(self, experts=4, top_k=2, **options):
        return MoE(64, 64, experts, top_k, device=self.device, dtype=self.dtype, **options)

    def tokens(self, *shape):
        return torch.randn(*shape, 64, device=self.device, dtype=self.dtype)

    @every_router
    @pytest.mark.parametrize("top_k", [1, 3])
    def test_routers(self, options, top_k):
        router = Router(64, 12, top_k, aux_loss_coef=0.5, bias=True, device=self.device, **options)
        torch.nn.init.normal_(router.bias)
        if router.e_score_correction_bias is not None:
            options = {**options, "selection_bias": router.e_score_correction_bias.uniform_(-1, 0)}
        x = self.tokens(45).float()
        ids, weights, loss = router(x.view(5, 9, 64))
        logits = x.double() @ router.weight.double().T + router.bias
        expected_ids, expected_weights, probabilities = route(logits, top_k, **options)
        assert_close(ids, expected_ids.reshape(5, 9, top_k), EXACT)
        limit = tolerance("routing_weights", "float32")
        assert_close(weights.flatten(0, 1), expected_weights, limit, dtype=torch.float32)
        assert loss.item() == pytest.approx(
            balancing_loss(expected_ids, probabilities, 0.5), rel=1e-5
        )
        assert torch.autograd.grad(loss, router.weight)[0].any()
        assert router.eval()(x).aux_loss == 0

    @every_router
    def test_a_nan_token_keeps_its_ids_distinct_and_in_range(self, options):
        layer = self.layer(12, 3, router=Router(64, 12, 3, **options))
        clean = self.tokens(9)
        x, others = clean.clone(), torch.arange(9) != 4
        x[4] = torch.nan
        (ids, weights, _), (clean_ids, clean_weights, _) = layer.gate(x), layer.gate(clean)
        assert len(set(ids[4].tolist()) & set(range(12))) == 3
        assert torch.equal(ids[others], clean_ids[others])
        assert torch.equal(weights[others], clean_weights[others])
        # With the same ids, since a CPU's BLAS rounds by how many rows an expert has.
        assert torch.equal(layer(x)[others], layer.experts(clean, ids, clean_weights)[others])

    def test_a_lone_weight_is_one_and_has_the_gradient_of_its_probability(self):
        router, x = Router(64, 4, 1, device=self.device), self.tokens(9).float()
        weights = router(x).routing_weights
        assert weights.eq(1).all()
        probabilities = (x @ router.weight.T).softmax(-1).amax(-1)
        torch.testing.assert_close(
            *(torch.autograd.grad(w.sum(), router.weight) for w in (weights, probabilities))
        )

    def test_loads_a_matrix_for_each_expert(self):
        shapes = {"gate": (4, 48, 64), "up": (4, 48, 64), "down": (4, 64, 48)}
        weights = {name: (torch.randn(s) / 8).to(self.dtype) for name, s in shapes.items()}
        biases = {name: torch.randn(s[:2]).to(self.dtype) for name, s in shapes.items()}
        state = {"0.gate.weight": torch.randn(3, 64)}
        for name in shapes:
            for kind, values in (("weight", weights[name]), ("bias", biases[name])):
                state |= {f"0.experts.{e}.{name}_proj.{kind}": values[e] for e in range(3)}
                state[f"0.shared_experts.{name}_proj.{kind}"] = values[3]
        keys = set(state)
        layer = MoE(64, 48, 3, 2, bias=True, num_shared_experts=1).to(self.device, self.dtype)
        torch.nn.Sequential(layer).load_state_dict(state)
        assert set(state) == keys

        x = self.tokens(33)
        ids, scales, _ = layer.gate(x)
        # The shared expert is a fourth that every token takes with weight 1.
        ids, scales = (
            torch.nn.functional.pad(t, (0, 1), value=v) for t, v in ((ids, 3), (scales, 1))
        )
        named = {f"{name}_bias": bias for name, bias in biases.items()}
        expected = expert_layer(x, ids, scales, stacked(**weights), 4, **named)
        assert_close(layer(x), expected, tolerance("y", self.dtype), dtype=self.dtype)

    def test_loads_its_own_state_and_can_be_copied(self):
        first, second, x = self.layer(), self.layer(), self.tokens(2, 5)
        y = first(x)
        assert first.aux_loss.requires_grad
        second.load_state_dict(first.state_dict())
        assert torch.equal(second(x), y)
        assert torch.equal(copy.deepcopy(first)(x), y)

    @every_router
    def test_no_tokens(self, options):
        layer = self.layer(12, 3, router=Router(64, 12, 3, **options))
        (layer(self.tokens(0)).sum() + layer.aux_loss).backward()
        assert layer.aux_loss == 0
        assert not any(parameter.grad.any() for parameter in layer.parameters())

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpointing(self, reentrant):
        layer, x = self.layer(), self.tokens(33).requires_grad_()

        def checkpointed(x, **options):
            return checkpoint(lambda x: layer(x, **options), x, use_reentrant=reentrant)

        assert all(map(torch.equal, gradients(layer, checkpointed, x), gradients(layer, layer, x)))

    def test_the_attribute_cannot_lose_its_gradient_in_silence(self):
        layer, x = self.layer(), self.tokens(33).requires_grad_()
        expected = layer(x, return_aux_loss=True)[1]
        y = checkpoint(layer, x, use_reentrant=True)
        assert layer.aux_loss == expected
        with pytest.raises(RuntimeError, match="return_aux_loss"):
            (y.sum() + layer.aux_loss).backward()
        with torch.no_grad():
            layer(x)
        assert not layer.aux_loss.requires_grad

    @every_router
    @pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
    def test_padding_stays_out_of_the_loss(self, options, dtype):
        layer = MoE(64, 64, 12, 3, router=Router(64, 12, 3, **options), device=self.device)
        x, mask = self.tokens(3, 11).float(), torch.rand(3, 11, device=self.device) < 0.5
        y, loss = layer(x, mask=mask.to(dtype), return_aux_loss=True)
        expected = layer.gate(x[mask]).aux_loss
        assert torch.equal(y, layer(x)) and not torch.isclose(layer.aux_loss, expected)
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(value, layer.gate.weight) for value in (loss, expected))
        )
        assert layer.gate(x, mask=torch.zeros_like(mask)).aux_loss == 0

    def test_compiles_whole(self):
        router = Router(64, 12, 3, **ROUTERS["deepseek"])
        layer, x = self.layer(12, 3, router=router), self.tokens(3, 11)
        mask = torch.ones(3, 11, device=self.device)
        y = torch.compile(layer, fullgraph=True, backend=self.compiler)(x, mask=mask)
        (y.float().square().mean() + layer.aux_loss).backward()
        compiled = [parameter.grad.clone() for parameter in layer.parameters()]
        for actual, expected in zip(compiled, gradients(layer, layer, x), strict=True):
            assert_close(actual, expected, tolerance("d_weights", self.dtype))

    def test_ddp_with_idle_experts(self):
        dist.init_process_group(self.process_group, store=dist.HashStore(), rank=0, world_size=1)
        try:
            layer = self.layer(8, 1)
            model = torch.nn.parallel.DistributedDataParallel(layer)
            # DDP refuses the second step if a parameter got no gradient in the first.
            for _ in range(3):
                down = gradients(layer, model, self.tokens(1))[-1]
                assert down.flatten(1).any(1).sum() == 1
        finally:
            dist.destroy_process_group()

    def test_training_follows_the_masked_layer(self):
        ours = MoE(16, 32, 4, 2, device=self.device)
        theirs = copy.deepcopy(ours)

        def masked_experts(x, ids, weights):
            floats = x, theirs.experts.gate_up_proj, theirs.experts.down_proj, weights
            x, gate_up, down, weights = (tensor.to(self.dtype) for tensor in floats)
            return masked(x, gate_up, down, ids, weights).float()

        theirs.experts.forward = masked_experts
        teacher = MoE(16, 32, 4, 2, device=self.device)
        batches = torch.randn(300, 256, 16, device=self.device)
        with torch.no_grad():
            teacher.gate.weight *= 4
            targets = teacher.experts(batches, *teacher.gate(batches)[:2]) * 10
        curves = [self.train(layer, batches, targets) for layer in (ours, theirs)]
        print("mean loss of each 50 steps, ours and masked:", *curves, sep="\n")
        assert curves[0][-1] < curves[0][0] / 1.5
        np.testing.assert_allclose(*curves, rtol=0.02)

    def train(self, layer, batches, targets):
        optimizer, losses = torch.optim.Adam(layer.parameters(), lr=4e-3), []
        for x, target in zip(batches, targets, strict=True):
            with torch.autocast(self.device, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
                loss = (layer(x) - target).square().mean() + layer.aux_loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).view(-1, 50).mean(1).cpu().numpy()
