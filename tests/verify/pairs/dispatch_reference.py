"""Sorts the assignments by expert."""

import torch

tokens = 333
experts = 60
top_k = 3


class Model(torch.nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, ids):
        counts = ids.flatten().bincount(minlength=self.experts)
        order = ids.flatten().argsort(stable=True)
        return counts, order, order.argsort()


def get_inputs():
    return [torch.randint(experts, (tokens, top_k))]


def get_init_inputs():
    return [experts]
