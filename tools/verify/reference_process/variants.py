"""Inputs that `get_inputs()` never draws, and on which shortcuts go wrong.

Each variant is an increasing function of a value, and leaves zeros that are part of the structure
alone. So symmetric, triangular and sorted inputs stay so.
"""

from collections.abc import Callable, Iterable, Sequence

import torch

from moekit.tools.verify.shared import tensors
from moekit.tools.verify.shared.tensors import Inputs

# Returns a new tensor with the same strides.
Change = Callable[[torch.Tensor], torch.Tensor]
# Runs the reference, which may overwrite the inputs. Counts its outputs that are not finite.
NonFinite = Callable[[Inputs], float]

# More zeros than this are there by design.
_STRUCTURAL_ZEROS = 0.05


def _bounds(values: torch.Tensor) -> tuple[float, float]:
    parts = list(tensors.chunks(values))
    extremes = values.new_empty(len(parts), 2)
    for index, [part] in enumerate(parts):
        extremes[index] = torch.stack(part.nan_to_num(0.0, 0.0, 0.0).aminmax())
    low, high = extremes.aminmax()
    return float(low), float(high)


def _keeping_zeros(function: Change, values: torch.Tensor) -> torch.Tensor:
    if tensors.count(lambda v: v == 0, values) > max(1, _STRUCTURAL_ZEROS * values.numel()):
        return tensors.mapped(lambda v: function(v).masked_fill(v == 0, 0), values)
    return tensors.mapped(function, values)


def signed(values: torch.Tensor) -> torch.Tensor:
    low, high = _bounds(values)
    if low < 0 < high or low == high:
        return tensors.strided(values, values.stride())
    return _keeping_zeros(lambda v: (v - (low + high) / 2) * 2, values)


def negative(values: torch.Tensor) -> torch.Tensor:
    low, high = _bounds(values)
    if low == high:
        return tensors.mapped(lambda v: -v.abs(), values)
    width = min(high - low, 2.0)
    return _keeping_zeros(lambda v: (v - high) * (width / (high - low)) - width / 16, values)


def nudged(values: torch.Tensor) -> torch.Tensor:
    """Raises the largest value, and leaves the rest as a cache last saw it."""
    low, high = _bounds(values)
    return tensors.mapped(lambda v: v.masked_fill(v == high, high + (high - low) / 4), values)


def _scaled(factor: float) -> Change:
    return lambda values: tensors.mapped(lambda v: v * factor, values)


# A variant is made in steps. Each step takes the first of its changes that the reference accepts.
RECIPES: dict[str, Sequence[Sequence[Change]]] = {
    "signed": [[signed]],
    "negative": [[negative]],
    "nudged": [[nudged]],
    # Far smaller, and tanh written with exp, as Triton kernels do, would be refused.
    "small": [[signed], [_scaled(1 / 16)]],
    # exp overflows float32 at 89.
    "large": [[signed], [_scaled(128), _scaled(16), _scaled(4)]],
}


def _apply(change: Change, inputs: Inputs, names: Iterable[str]) -> Inputs:
    chosen = set(names)

    def visit(name: str, value: torch.Tensor) -> torch.Tensor:
        return change(value) if name in chosen else tensors.strided(value, value.stride())

    return tensors.map_inputs(visit, inputs)


def continuous_names(inputs: Inputs) -> list[str]:
    return [k for k, v in tensors.named_inputs(inputs).items() if tensors.is_continuous(v)]


def make(
    variant: str, inputs: Inputs, non_finite: NonFinite, names: Sequence[str] = ()
) -> Inputs | None:
    """Changes the named inputs, or all that can vary. None if the reference accepts no change."""
    names = names or continuous_names(inputs)
    allowed = non_finite(tensors.copied(inputs))
    # All inputs at once; failing that one by one, as when one of them is a variance.
    groups = [[name] for name in names] if len(names) > 1 else []
    changed = False
    for changes in RECIPES[variant]:
        changed = False
        for group in [names, *groups]:
            for change in changes:
                if non_finite(_apply(change, inputs, group)) <= allowed:
                    # Made again, which costs less memory than a copy kept during the run.
                    inputs, changed = _apply(change, inputs, group), True
                    break
            if changed and group is names:
                break
    return inputs if changed else None
