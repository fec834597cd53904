"""Checks the weights that a layer is made from, whichever device it is for."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from moekit.kernels.base.torch.checks import check_cpu_tensor, check_integer, check_shape
from moekit.kernels.cpu_moe._spec import Spec
from moekit.kernels.formats import UNGATED

Layer = TypeVar("Layer")


def unstack(
    gate: torch.Tensor | None,
    up: torch.Tensor,
    down: torch.Tensor,
    activation: str | None,
    check: Callable[[str, Any], None],
) -> Iterator[tuple[Any, ...]]:
    """Each expert's `(gate, up, down)`. `check` first sees each stack and its name."""
    label, first = ("up", up) if gate is None and activation == UNGATED else ("gate", gate)
    for name, weights in {label: first, "up": up, "down": down}.items():
        check(name, weights)
    assert first is not None
    if first.dim() != 3 or not first.numel():
        raise ValueError(f"{label} must have shape [E, I, H], got {list(first.shape)}")
    experts, intermediate, hidden = first.shape
    check_shape("up", up, first.shape)
    check_shape("down", down, (experts, hidden, intermediate))
    gates = [None] * experts if gate is None else gate.detach()
    return zip(gates, up.detach(), down.detach(), strict=True)


def first_shape(gate: torch.Tensor) -> tuple[int, int]:
    if gate.dim() != 2:
        raise ValueError(f"each expert's gate must be a matrix, got shape {list(gate.shape)}")
    return gate.shape[0], gate.shape[1]


def by_slot(expert_map: Any, num_experts: int, name: str = "expert_map") -> list[int]:
    """The source expert of each slot."""
    num_experts = check_integer("num_experts", num_experts, 1)
    if expert_map is None:
        return list(range(num_experts))
    if not isinstance(expert_map, Iterable):
        raise TypeError(f"{name} must be a list of experts, got {expert_map!r}")
    sources = [check_integer(f"each entry of {name}", e, 0, num_experts - 1) for e in expert_map]
    if not sources:
        raise ValueError(f"{name} is empty")
    return sources


def biases_by_slot(
    spec: Spec, biases: Mapping[str, Any], num_experts: int, sources: list[int]
) -> dict[str, torch.Tensor]:
    chosen = {}
    for name, bias in biases.items():
        if bias is not None:
            if name not in spec.bias_sizes:
                raise ValueError(f"{name} must be None, because {spec.activation} has no gate")
            check_cpu_tensor(name, bias)
            check_shape(name, bias, (num_experts, spec.bias_sizes[name]))
            chosen[name] = bias.detach()[sources].float().contiguous()
            if bad := chosen[name].isfinite().all(1).logical_not().nonzero().tolist():
                raise ValueError(
                    f"{name} of expert {sources[bad[0][0]]} has a value that is not finite"
                )
    return chosen


def consume(
    triples: Iterable[Any],
    num_experts: int,
    activation: str,
    sources: list[int],
    start: Callable[[Sequence[Any]], Layer],
    add: Callable[[Layer, int, list[int], Sequence[Any]], None],
) -> Layer:
    """Starts a layer from the first expert's matrices, then adds each expert to its slots."""
    layer, expert = None, 0
    # Not enumerate(), which would hold each expert until the next had been made.
    for triple in triples:
        if expert == num_experts:
            raise ValueError(f"triples has more than num_experts = {num_experts} items")
        if not isinstance(triple, tuple | list) or len(triple) != 3:
            raise TypeError("each item of triples must be (gate, up, down)")
        if activation == UNGATED:
            if triple[0] is not None:
                raise ValueError(f"gate must be None, because {activation} has no gate")
            triple = triple[1:]
        if layer is None:
            layer = start(triple)
        slots = [slot for slot, source in enumerate(sources) if source == expert]
        add(layer, expert, slots, triple)
        del triple
        expert += 1
    if layer is None or expert < num_experts:
        raise ValueError(f"triples has {expert} items, but num_experts is {num_experts}")
    return layer
