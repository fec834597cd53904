"""Finds a model's expert layers, and fits packed experts into those that are unusual.

Most models follow transformers' experts interface. Llama 4, DBRX and JetMoE do not, and a few that
do also normalise each expert's output.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moekit.kernels.checkpoints import Geometry
from moekit.kernels.models._gating import find_gating, is_experts, match_gate


def expert_layers(skeleton: Any) -> list[Geometry]:
    return [layer for item in skeleton.named_modules() if (layer := _geometry(*item))]


def _geometry(name: str, module: Any) -> Geometry | None:
    def gated_by(activation: Any) -> Any:
        return match_gate(module, lambda x: activation(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1])

    kind, place, has_bias = type(module).__name__, name, False
    matrices: tuple[str, ...] = ("gate_up_proj", "down_proj")
    if is_experts(module):
        gating, transposed, has_bias = find_gating(module), module.is_transposed, module.has_bias
        matrices = matrices if module.has_gate else ("up_proj", "down_proj")
        shape = (module.down_proj.mT if transposed else module.down_proj).shape
    elif kind == "Llama4TextExperts":
        gating, transposed, shape = gated_by(module.act_fn), True, module.down_proj.mT.shape
    elif kind == "DbrxExperts":
        gating, transposed = gated_by(module.mlp.activation_fn), False
        shape = module.num_experts, module.hidden_size, module.ffn_hidden_size
        matrices = "mlp.w1", "mlp.v1", "mlp.w2"
    elif kind == "JetMoeMoE":
        gating, transposed = gated_by(module.activation), False
        shape, place = module.output_linear.weight.shape, f"{name}.experts"
        matrices = "input_linear.weight", "output_linear.weight"
    else:
        return None
    experts, hidden, intermediate = shape
    parameters = tuple(f"{name}.{matrix}" for matrix in matrices)
    return Geometry(place, experts, hidden, intermediate, gating, transposed, has_bias, parameters)


def replaced_parameters(skeleton: Any, layer: Geometry) -> dict[str, Any]:
    """The matrices and biases that packed experts stand in for, by their names in the layer."""
    biases = (f"{name}_bias" for name in layer.parameters if layer.has_bias)
    return {
        name.removeprefix(f"{layer.name}."): skeleton.get_parameter(name)
        for name in (*layer.parameters, *biases)
    }


def drop_matrices(model: Any, layer: Geometry) -> None:
    for name in layer.parameters:
        owner, _, parameter = name.rpartition(".")
        delattr(model.get_submodule(owner), parameter)


def install_experts(model: Any, layer: Geometry, experts: nn.Module) -> None:
    """Puts `experts`, which has the call of transformers' interface, in the layer's place."""
    owner, _, attribute = layer.name.rpartition(".")
    block = model.get_submodule(owner)
    original = getattr(block, attribute, None)
    if getattr(original, "has_post_expert_norm", False):
        experts = _NormedExperts(experts, original)
    elif type(original).__name__ == "DbrxExperts":
        experts = _DbrxExperts(experts)
    setattr(block, attribute, experts)
    if replacement := _BLOCKS.get(type(block).__name__):
        model.set_submodule(owner, replacement(block))


def normed_sum(
    experts: Callable[..., Tensor],
    norm: Callable[[Tensor, Tensor], Tensor],
    num_experts: int,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
) -> Tensor:
    """Runs each choice as a token of its own, so that its output is normalised before the sum."""
    choices, rows = ids.reshape(-1, 1), x.repeat_interleave(ids.shape[-1], dim=0)
    outputs = experts(rows, choices, weights.new_ones(choices.shape))
    outputs = norm(outputs, choices[:, 0].clamp(0, num_experts - 1)).unflatten(0, ids.shape)
    weights = weights.masked_fill((ids < 0) | (ids >= num_experts), 0)
    return (outputs * weights[..., None]).sum(-2).to(x.dtype)


class _NormedExperts(nn.Module):
    def __init__(self, packed: nn.Module, original: Any) -> None:
        super().__init__()
        self.packed, self.num_experts = packed, original.num_experts
        self.post_expert_norm = original.post_expert_norm
        self._norm = type(original)._apply_post_expert_norm

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        norm = functools.partial(self._norm, self)
        return normed_sum(self.packed, norm, self.num_experts, x, ids, weights)


class _DbrxExperts(nn.Module):
    """DBRX flattens its routing but not its tokens."""

    def __init__(self, packed: nn.Module) -> None:
        super().__init__()
        self.packed = packed

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        y: Tensor = self.packed(x.flatten(0, -2), ids, weights)
        return y.view(x.shape)


class _Llama4Moe(nn.Module):
    """Llama 4 weights an expert's input, so each choice runs as a token of its own."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.experts, self.router = block.experts, block.router
        self.shared_expert, self.top_k = block.shared_expert, block.top_k

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.flatten(0, -2)
        scores, logits = self.router(x)
        ids = logits.topk(self.top_k).indices
        rows, choices = (x[:, None] * scores.gather(1, ids)[..., None]), ids.reshape(-1, 1)
        y = self.experts(rows.flatten(0, 1), choices, x.new_ones(choices.shape))
        return self.shared_expert(x) + y.unflatten(0, ids.shape).sum(1), logits


class _JetMoe(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.experts, self.router, self.bias = block.experts, block.router, block.bias

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        best = self.router(tokens)[-1].topk(self.router.top_k)
        y = self.experts(tokens, best.indices, torch.softmax(best.values, dim=1).to(x.dtype))
        result: Tensor = y.view(x.shape) + self.bias
        return result


_BLOCKS: dict[str, Callable[[Any], nn.Module]] = {"Llama4TextMoe": _Llama4Moe, "JetMoeMoE": _JetMoe}
