"""A small DDP run, with and without the compression hook: one network learns to copy another."""

import functools
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from moekit.bench.collectives.ranks import Ranks
from moekit.bench.harness import tables
from moekit.bench.harness.runner import Implementation, Verdict
from moekit.kernels import compression_hook

_STEPS, _REPORT_EVERY = 400, 100
_BATCH, _INPUTS, _OUTPUTS = 64, 16, 4
# A run has converged if it ends this close to the uncompressed one.
_LOSS_MARGIN = 0.05


class Run(NamedTuple):
    losses: list[float]  # On held-out data: before the first step, and after each.
    # After each step: the norm of all errors in the averaged gradients so far, summed as vectors,
    # over that of the first gradient.
    drifts: list[float]
    checksum: int  # Of the final weights.


def fit(
    group: dist.ProcessGroup | None, hook: dict[str, Any] | None, device: str, steps: int
) -> Run:
    """`hook` holds the arguments of `compression_hook`. None trains with DDP's own all-reduce."""
    torch.manual_seed(0)
    teacher, student = (
        nn.Sequential(nn.Linear(_INPUTS, width), nn.Tanh(), nn.Linear(width, _OUTPUTS)).to(device)
        for width in (8, 64)
    )
    held_out = torch.randn(512, _INPUTS).to(device)
    # Small buckets, so that there are several, as in a real model.
    model = DistributedDataParallel(student, process_group=group, bucket_cap_mb=0.001)
    if hook is not None:
        model.register_comm_hook(*compression_hook(group=group, **hook))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def loss(network: nn.Module, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(network(x), teacher(x).detach())

    torch.manual_seed(1 + dist.get_rank(group))
    losses = [loss(student, held_out).item()]
    # Gradients add up in the weights, so it is the sum of their errors that moves the weights.
    errors, first_norm, drifts = torch.zeros((), dtype=torch.float64), None, [0.0]
    for x in torch.randn(steps, _BATCH, _INPUTS).to(device):
        exact = _flat(torch.autograd.grad(loss(student, x), list(student.parameters())))
        dist.all_reduce(exact, group=group)
        exact /= dist.get_world_size(group)
        optimizer.zero_grad()
        loss(model, x).backward()
        errors = errors + _flat(parameter.grad for parameter in student.parameters()) - exact
        first_norm = first_norm or exact.norm().item()
        drifts.append(errors.norm().item() / first_norm)
        optimizer.step()
        losses.append(loss(student, held_out).item())
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    return Run(losses, drifts, zlib.crc32(weights.numpy().data))


def _flat(gradients: Iterable[Any]) -> torch.Tensor:
    return nn.utils.parameters_to_vector(gradients).double()


def run(ranks: Ranks, formats: list[str]) -> None:
    hooks: dict[str, dict[str, Any] | None] = {f"{ranks.backend} fp32": None}
    for format in formats:
        hooks[f"moekit {format}"] = {"format": format}
        hooks[f"moekit {format}, no feedback"] = {"format": format, "error_feedback": False}
    last_losses = []  # The first is that of the uncompressed run.

    def check(hook: dict[str, Any] | None) -> Verdict:
        runs = ranks.gather(fit(None, hook, ranks.device.device.type, _STEPS))
        losses = runs[0].losses[::_REPORT_EVERY]
        last_losses.append(losses[-1])
        excess, problem = losses[-1] / last_losses[0] - 1, None
        if len({run.checksum for run in runs}) > 1:
            problem = "the ranks' weights differ"
        elif not excess < _LOSS_MARGIN:
            problem = f"the loss ends {excess:.0%} above the uncompressed run's"
        extra = {"wire_bytes": None, "losses": losses, "drifts": runs[0].drifts[::_REPORT_EVERY]}
        return Verdict(abs(excess), problem, extra=extra)

    def at(series: str, step: int, style: str) -> tables.Column:
        return tables.column(lambda record: record[series][step // _REPORT_EVERY], style)

    runs = [
        Implementation(name, functools.partial(check, hook), case=ranks.case)
        for name, hook in hooks.items()
    ]
    ranks.run({"mode": "training", "steps": _STEPS}, runs)
    steps = range(0, _STEPS + 1, _REPORT_EVERY)
    figures = {f"loss, step {step}": at("losses", step, "{:.4e}") for step in (0, _STEPS)}
    figures |= {f"drift, step {step}": at("drifts", step, "{:.1e}") for step in steps[1:]}
    title = "held-out loss; drift is the summed error of the gradients, over the first gradient"
    ranks.show(title, {"gradients": tables.column("implementation")}, figures)
