import torch

from moekit.kernels import dispatch


class ModelNew(torch.nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, ids):
        plan = dispatch(ids, self.experts)
        return [part.flatten().long() for part in (plan.counts, plan.order, plan.inverse)]
