import math

import pytest
import torch

from moekit.bench.harness.workload import ROUTINGS, LayerWeights, Workload, synthetic_batches
from moekit.bench.models import divergence
from moekit.bench.shapes import Shape

SHAPE = Shape(32, 4, 64, 96)


def test_synthetic_experts_all_differ():
    experts = LayerWeights.synthetic(SHAPE).experts()
    assert [matrix.shape for matrix in experts[0]] == [(96, 64), (96, 64), (64, 96)]
    assert len({tuple(matrix[0].tolist()) for triple in experts for matrix in triple}) == 3 * 32


def test_a_checkpoints_layout_survives():
    gate_up, down = torch.randn(3, 10, 4), torch.randn(3, 4, 5)
    layer = LayerWeights.of(gate_up, down, top_k=2)
    assert layer.shape == Shape(3, 2, 4, 5)
    assert torch.equal(layer.expert(2)[1], gate_up[2, 5:])
    assert all(map(torch.equal, layer.fused_copy(), (gate_up, down)))


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("tokens", [1, 3, 200])
def test_every_expert_is_used_before_any_is_used_again(routing, tokens):
    batches = synthetic_batches(SHAPE, tokens, routing)
    used = [set(batch.ids.flatten().tolist()) for batch in batches]
    assert set().union(*used) == set(range(32))
    assert len(set().union(*used[:-1])) == sum(map(len, used[:-1]))
    assert all(len(set(row)) == 4 for batch in batches for row in batch.ids.tolist())


def test_skewed_routing_has_a_busy_expert():
    busiest = {
        routing: synthetic_batches(SHAPE, 1000, routing)[0].ids.flatten().bincount().max()
        for routing in ROUTINGS
    }
    assert busiest["uniform"] < 170 < 500 < busiest["skewed"]


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize(("budget", "most"), [(0, 4), (10, 10), (999, 32)])
def test_sample_tokens_keep_to_their_budget_of_experts(real, budget, most):
    captured = synthetic_batches(SHAPE, 50, "uniform")[:1] if real else None
    sample = Workload("w", [LayerWeights.synthetic(SHAPE)], captured).sample_tokens(0, 8, budget)
    assert 4 <= sample.distinct_experts() <= most
    assert 1 <= len(sample) <= 8


def test_the_attention_sink_is_no_sample_token():
    text = synthetic_batches(SHAPE, 50, "uniform")[0]
    sample = Workload("w", [LayerWeights.synthetic(SHAPE)], [text]).sample_tokens(0, 8, 999)
    assert len(sample.x.unique(dim=0)) == 8
    assert not (sample.x == text.x[0]).all(dim=1).any()


def test_captured_text_is_repeated_for_a_longer_batch():
    text = synthetic_batches(SHAPE, 10, "uniform")[0]
    (batches,) = Workload("w", [LayerWeights.synthetic(SHAPE)], [text]).batches(25, "real")
    assert torch.equal(batches[0].x, torch.cat([text.x, text.x, text.x[:5]]))


def test_divergence_of_known_distributions():
    reference = torch.tensor([[0.75, 0.25]]).log().expand(64, 2)
    result = divergence.by_token(reference, torch.tensor([[0.4, 0.6]]).log().expand(64, 2) + 3)
    kl = 0.75 * math.log(0.75 / 0.4) + 0.25 * math.log(0.25 / 0.6)
    summary = divergence.summarize(result, peer=divergence.by_token(reference, reference))
    assert (summary["kl"], summary["kl_minus_peer"]) == pytest.approx((kl, kl), rel=1e-5)
    assert summary["top1_agreement"] == 0
