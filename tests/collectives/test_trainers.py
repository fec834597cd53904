"""MoE and ExpertParallelMoE inside what trainers wrap them in, against one plain process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from moekit.kernels import ExpertParallelMoE, MoE
from tests.collectives.layer_work import share
from tests.collectives.rank_work import drawn

HIDDEN, STEPS = 16, 2
# Rank 1 has no experts, and rank 2 no tokens.
EXPERTS, TOKENS = (3, 0, 1), (5, 2, 0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.moe = nn.Linear(HIDDEN, HIDDEN), MoE(HIDDEN, 8, sum(EXPERTS), 2)

    def forward(self, x):
        y, aux_loss = self.moe(self.linear(x), return_aux_loss=True)
        y += x
        return y, aux_loss


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks = nn.Linear(HIDDEN, HIDDEN), nn.ModuleList([Block(), Block()])
        self.call = lambda block, x: block(x)

    def forward(self, x):
        x, loss = self.first(x), 0
        for block in self.blocks:
            x, aux_loss = self.call(block, x)
            loss = loss + aux_loss
        return loss + x.square().sum() / 100


def batch(rank, step):
    return drawn(10 * step + rank, (2, TOKENS[rank], HIDDEN))


def spread(model, group):
    """Keeps this rank's share of each block's experts, and returns the names of their weights."""
    own = share(EXPERTS, dist.get_rank(group))
    for block in model.blocks:
        local = [nn.Parameter(w.detach()[own].clone()) for w in block.moe.experts.parameters()]
        block.moe.experts = ExpertParallelMoE(local, sum(EXPERTS), group)
    return [name for name, _ in model.named_parameters() if "local_experts" in name]


def wrap(model, group, wrapper, ignored):
    if wrapper == "ddp":
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
        return DistributedDataParallel(model, process_group=group)
    mesh = DeviceMesh.from_group(group, "cpu")
    kept = {model.get_parameter(name) for name in ignored}
    for module in (*(block.moe for block in model.blocks), *model.blocks, model):
        fully_shard(module, mesh=mesh, ignored_params=kept)
    return model


def _train(group, parallel, wrapper, options):
    rank, model = dist.get_rank(group), Model()
    single = copy.deepcopy(model)
    local = spread(model, group) if parallel else []
    if "reentrant" in options or "non-reentrant" in options:
        model.call = functools.partial(checkpoint, use_reentrant="reentrant" in options)
    if "compile" in options:
        torch.compiler.reset()
        for block in model.blocks:
            block.compile(backend="aot_eager")
    wrapped = wrap(model, group, wrapper, local)
    for step in range(STEPS):
        model.zero_grad(), single.zero_grad()
        wrapped(batch(rank, step)).backward()
        sum(single(batch(other, step)) for other in range(len(TOKENS))).backward()
    # Gathered first, so that a rank whose check fails leaves no other waiting.
    gradients = [
        p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in model.parameters()
    ]
    names = dict(model.named_parameters())
    for name, actual, whole in zip(names, gradients, single.parameters(), strict=True):
        expected = whole.grad[share(EXPERTS, rank)] if name in local else whole.grad / len(TOKENS)
        if expected.numel():
            assert (actual - expected).norm() < 1e-5 * expected.norm(), name


@pytest.mark.parametrize(
    "options",
    [(), ("reentrant",), ("non-reentrant",), ("compile", "non-reentrant")],
    ids=lambda options: "+".join(options) or "plain",
)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("parallel", [False, True], ids=["MoE", "ExpertParallelMoE"])
def test_gradients_match_one_process(ranks, parallel, wrapper, options):
    ranks.run(_train, parallel, wrapper, options, size=len(TOKENS))


def _wrap_the_experts_too(group, wrapper):
    model = Model()
    for block in model.blocks:
        halves = [nn.Parameter(w.detach()[:2].clone()) for w in block.moe.experts.parameters()]
        block.moe.experts = ExpertParallelMoE(halves, sum(EXPERTS), group)
    wrap(model, group, wrapper, [])(batch(0, 0))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_wrapper_that_would_mix_the_ranks_experts_is_refused(ranks, wrapper):
    for outcome in ranks.outcomes(_wrap_the_experts_too, wrapper, size=2):
        assert "ranks that hold different experts" in str(outcome)
