import torch
from torch import nn

from moekit.kernels import moe_experts


class ModelNew(nn.Module):
    def __init__(self, experts, hidden, intermediate):
        super().__init__()
        self.gate_up = nn.Parameter(torch.empty(experts, 2 * intermediate, hidden))
        self.down = nn.Parameter(torch.empty(experts, hidden, intermediate))

    def forward(self, x, ids, weights):
        return moe_experts(x, self.gate_up, self.down, ids, weights)
