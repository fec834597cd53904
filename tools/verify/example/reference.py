"""SwiGLU, the activation between an expert's two matrix products."""

import torch

tokens = 64
width = 1408


class Model(torch.nn.Module):
    def forward(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return torch.nn.functional.silu(gate) * up


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(tokens, 2 * width)]


def get_init_inputs() -> list[object]:
    return []
