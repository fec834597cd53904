"""Runs the expert-parallel layer on ranks, and the same tokens through one process."""

import dataclasses
import itertools

import torch
import torch.distributed as dist

from moekit.golden.compare import Tolerance, assert_close
from moekit.kernels import ExpertParallelMoE, moe_experts
from tests.collectives import rank_work

HIDDEN, WIDTH, TOP_K = 200, 64, 3
# Only the order of float32 sums differs.
SAME_SUMS = Tolerance(row=1e-5, element=1e-4)


@dataclasses.dataclass(frozen=True)
class Setup:
    """By rank: the experts that it holds, and its tokens. Routing names only `used` experts."""

    experts: tuple[int, ...]
    tokens: tuple[int, ...]
    used: int | None = None
    dtype: torch.dtype = torch.float32
    device: str = "cpu"

    def weights(self):
        generator, count = torch.Generator().manual_seed(1), sum(self.experts)
        shapes = (count, 2 * WIDTH, HIDDEN), (count, HIDDEN, WIDTH)
        drawn = [torch.randn(shape, generator=generator) / shape[-1] ** 0.5 for shape in shapes]
        return [tensor.to(self.device, self.dtype) for tensor in drawn]

    def inputs(self):
        """x, ids, routing weights and the output's gradient, for the tokens of all ranks."""
        generator, count = torch.Generator().manual_seed(2), sum(self.tokens)
        x, dy = torch.randn(2, count, HIDDEN, generator=generator).to(self.dtype)
        ids = torch.randint(self.used or sum(self.experts), (count, TOP_K), generator=generator)
        weights = torch.rand(count, TOP_K, generator=generator) + 0.5
        ids[1::5, 0], ids[2::5, 1], ids[3:4] = -1, sum(self.experts), -1
        weights[(ids < 0) | (ids == sum(self.experts))] = torch.nan
        return [tensor.to(self.device) for tensor in (x, ids, weights, dy)]


def share(counts, rank):
    bounds = [0, *itertools.accumulate(counts)]
    return slice(bounds[rank], bounds[rank + 1])


def train_step(group, setup, tweaks=None, frozen_inputs=False, **options):
    rank = dist.get_rank(group)
    local = [torch.nn.Parameter(w[share(setup.experts, rank)]) for w in setup.weights()]
    x, ids, weights, dy = (t[share(setup.tokens, rank)].clone() for t in setup.inputs())
    # A rank with no tokens is likely to make its empty tensors without requires_grad.
    if len(x) and not frozen_inputs:
        x.requires_grad_(), weights.requires_grad_()
    with rank_work.settings(**(tweaks or {})):
        layer = ExpertParallelMoE(local, sum(setup.experts), group, **options)
        assert list(layer.parameters()) == local
        y = layer(x, ids, weights)
        y.backward(dy)
    assert all(parameter.grad is not None for parameter in local if len(parameter))
    gradients = [torch.zeros_like(t) if t.grad is None else t.grad for t in (x, weights, *local)]
    return [tensor.detach().cpu() for tensor in (y, *gradients)]


def check_training(ranks, setup, tolerance=SAME_SUMS, frozen_inputs=False, **options):
    """Returns the output's row error."""
    size = len(setup.experts)
    results = ranks.run(train_step, setup, size=size, frozen_inputs=frozen_inputs, **options)
    single = dataclasses.replace(setup, device="cpu")
    x, ids, weights, dy = single.inputs()
    leaves = [tensor.float().requires_grad_() for tensor in (x, weights, *single.weights())]
    y = moe_experts(
        leaves[0], *leaves[2:], ids, leaves[1], activation=options.get("activation", "silu")
    )
    y.backward(dy.float())
    names = "y", "dx", "dweights", "dgate_up", "ddown"
    errors = {}
    expected = [y, *(leaf.grad for leaf in leaves)]
    for name, parts, reference in zip(names, zip(*results, strict=True), expected, strict=True):
        if frozen_inputs and name in ("dx", "dweights"):
            continue
        # A row of K gradients may cancel to nothing, and a weight's row may be one token's alone.
        rows = {"dweights": (1, -1), "y": (-1, HIDDEN), "dx": (-1, HIDDEN)}
        shape = rows.get(name, (len(reference), -1))
        actual, dtype = torch.cat(parts).view(shape), setup.dtype
        dtype = torch.float32 if name == "dweights" else dtype
        errors[name] = assert_close(
            actual, reference.view(shape), tolerance, dtype=dtype, name=name
        )
    return errors["y"].row_error
