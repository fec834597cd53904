"""Chooses the experts that live on the GPU."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from moekit.kernels.models._gating import is_experts
from moekit.kernels.models._module import PackedExperts


def count_routing(
    model: Any, text: str | Sequence[str], tokenizer: Any, *, context: int = 1024
) -> torch.Tensor:
    """How often each expert is chosen on `text`: int64 [expert layers, experts], on the CPU.

    `model` comes from `load_model` or from transformers. Texts run `context` tokens at a time.
    """
    if context < 1:
        raise ValueError(f"context must be at least 1, got {context}")
    modules = [m for m in model.modules() if isinstance(m, PackedExperts) or is_experts(m)]
    if not modules:
        raise ValueError(f"{type(model).__name__} has no expert layers")
    texts = [text] if isinstance(text, str) else text
    encoded = [tokenizer(one, verbose=False)["input_ids"] for one in texts if one]
    if not any(encoded):
        raise ValueError("text is empty")
    experts = max(module.num_experts for module in modules)
    counts = {module: torch.zeros(experts, dtype=torch.int64, device="cpu") for module in modules}

    def record(module: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        ids = arguments[1].flatten().cpu()
        counts[module] += ids[(ids >= 0) & (ids < module.num_experts)].bincount(minlength=experts)

    hooks = [module.register_forward_pre_hook(record) for module in modules]
    try:
        with torch.no_grad():
            for tokens in filter(None, encoded):
                for piece in torch.tensor(tokens, device=model.device).split(context):
                    model.base_model(piece[None], use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    return torch.stack(list(counts.values()))


def place(gpu_experts: Any, routing_counts: Any, layers: int, experts: int) -> list[list[int]]:
    """Each layer's GPU experts, from a number or a mask."""
    shapes = f"[{experts}] or [{layers}, {experts}]"
    wrong_type = TypeError(
        f'gpu_experts must be "auto", a number of experts, or a bool mask {shapes}'
    )
    try:
        chosen = torch.as_tensor(gpu_experts, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise wrong_type from None
    if chosen.dim() > 0 and chosen.dtype == torch.bool:
        if routing_counts is not None:
            raise ValueError("routing_counts needs a number as gpu_experts, not a mask")
        rows = _by_layer("gpu_experts", chosen, layers, experts)
        return [row.nonzero().flatten().tolist() for row in rows]
    if chosen.dim() > 0 or chosen.dtype == torch.bool or chosen.is_floating_point():
        raise wrong_type
    if not 0 <= (number := operator.index(chosen)) <= experts:
        raise ValueError(f"gpu_experts must be from 0 to {experts}, got {number}")
    counts = layer_counts(routing_counts, layers, experts)
    busiest = counts.argsort(dim=1, descending=True, stable=True)[:, :number]
    return busiest.sort(dim=1).values.tolist()


def layer_counts(routing_counts: Any, layers: int, experts: int) -> torch.Tensor:
    counts = [0] * experts if routing_counts is None else routing_counts
    return _by_layer("routing_counts", torch.as_tensor(counts, device="cpu"), layers, experts)


def _by_layer(name: str, values: torch.Tensor, layers: int, experts: int) -> torch.Tensor:
    if values.shape not in ((experts,), (layers, experts)):
        raise ValueError(
            f"{name} must have shape [{experts}] or [{layers}, {experts}], got {list(values.shape)}"
        )
    return values.expand(layers, experts)
