"""ggml's importance matrix: the mean square of each expert's inputs, as in llama-imatrix."""

import torch

from moekit.bench.harness.workload import Batch, LayerWeights
from moekit.kernels.cpu_matmul import PackedMatrix


def measure(weights: LayerWeights, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """The layer's output, and [E, H + I] importances: those of gate and up, then those of down.

    The products are in int8, which is three times as fast and barely moves a mean square.
    """
    shape, y = weights.shape, torch.zeros_like(batch.x)
    # As in llama.cpp, all inputs count the same for an expert that saw no token.
    importance = torch.ones(shape.num_experts, shape.hidden_size + shape.intermediate_size)
    for expert in batch.ids.unique().tolist():
        gate, up, down = (PackedMatrix(matrix, "int8") for matrix in weights.expert(expert))
        tokens, ranks = (batch.ids == expert).nonzero(as_tuple=True)
        x = batch.x[tokens]
        hidden = torch.nn.functional.silu(gate(x)) * up(x)
        importance[expert] = torch.cat([x.square().mean(0), hidden.square().mean(0)])
        y.index_add_(0, tokens, down(hidden) * batch.weights[tokens, ranks, None])
    return y, importance
