import functools

import torch
from torch import nn

from moekit.kernels import CpuExperts

weight_format = "bf16"


class ModelNew(nn.Module):
    def __init__(self, experts, hidden, intermediate):
        super().__init__()
        self.gate_up = nn.Parameter(torch.empty(experts, 2 * intermediate, hidden))
        self.down = nn.Parameter(torch.empty(experts, hidden, intermediate))

    @functools.cached_property
    def packed(self):
        """Made at the first call, by when the reference's parameters have been loaded."""
        gate, up = self.gate_up.detach().chunk(2, dim=1)
        return CpuExperts.from_weights(gate, up, self.down.detach(), format=weight_format)

    def forward(self, x, ids, weights):
        return self.packed(x, ids, weights)
