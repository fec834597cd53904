"""The expert layer as a loop over the experts."""

import torch
from torch import nn

tokens = 45
experts = 6
top_k = 3
hidden = 256
intermediate = 128


class Model(nn.Module):
    def __init__(self, experts, hidden, intermediate):
        super().__init__()
        self.gate_up = nn.Parameter(torch.randn(experts, 2 * intermediate, hidden) / hidden**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, intermediate) / intermediate**0.5)

    def forward(self, x, ids, weights):
        y = torch.zeros_like(x)
        for expert, (gate_up, down) in enumerate(zip(self.gate_up, self.down, strict=True)):
            token, choice = torch.where(ids == expert)
            gate, up = (x[token] @ gate_up.T).chunk(2, dim=-1)
            output = (nn.functional.silu(gate) * up) @ down.T
            y.index_add_(0, token, output * weights[token, choice, None])
        return y


def get_inputs():
    weights, ids = torch.randn(tokens, experts).softmax(-1).topk(top_k)
    return [torch.randn(tokens, hidden), ids, weights]


def get_init_inputs():
    return [experts, hidden, intermediate]
