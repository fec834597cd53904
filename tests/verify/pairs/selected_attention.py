import torch

from moekit.kernels import selected_attention


class ModelNew(torch.nn.Module):
    def __init__(self, geometry):
        super().__init__()
        self.geometry = geometry

    def forward(self, *inputs):
        return selected_attention(*inputs, **self.geometry)
