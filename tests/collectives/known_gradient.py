"""A DDP model whose true gradient is known."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from moekit.kernels import compression_hook
from tests.collectives.rank_work import drawn


class _Linear(nn.Module):
    """Its gradient is its input."""

    def __init__(self, sizes):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(size) for size in sizes)

    def forward(self, x):
        return torch.cat(list(self.parts)) @ x


SIZES = (700, 45, 1000, 300)


def gradients(group, hook, steps, device="cpu", overflow_at=None):
    """Returns the averaged gradient of each step, when each rank's own never changes."""
    # Small buckets, so that there are several and DDP regroups them after the first step.
    model = DistributedDataParallel(
        _Linear(SIZES).to(device), process_group=group, bucket_cap_mb=0.002
    )
    model.register_comm_hook(*compression_hook(group=group, **hook))
    x = drawn(dist.get_rank(group), sum(SIZES)).to(device)
    history = []
    for step in range(steps):
        model.zero_grad()
        model(x * torch.inf if step == overflow_at and dist.get_rank(group) == 0 else x).backward()
        history.append(torch.cat([parameter.grad for parameter in model.parameters()]).cpu())
    return torch.stack(history)
