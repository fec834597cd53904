"""Inputs that `get_inputs()` never draws, and on which shortcuts go wrong.

Each variant is an increasing function of a value, and leaves zeros that are part of the structure
alone. So symmetric, triangular and sorted inputs stay so.
"""

from collections.abc import Callable, Iterable, Sequence

import torch

from moekit.tools.verify.shared import tensors
from moekit.tools.verify.shared.tensors import Inputs

Change = Callable[[torch.Tensor], torch.Tensor]

# More zeros than this are there by design.
_STRUCTURAL_ZEROS = 0.05


def _bounds(values: torch.Tensor) -> tuple[float, float]:
    finite = values.nan_to_num(0.0, 0.0, 0.0) if not values.isfinite().all() else values
    return float(finite.min()), float(finite.max())


def _keeping_zeros(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    zeros = old == 0
    structural = int(zeros.count_nonzero()) > max(1, _STRUCTURAL_ZEROS * old.numel())
    return new.masked_fill(zeros, 0) if structural else new


def signed(values: torch.Tensor) -> torch.Tensor:
    low, high = _bounds(values)
    if low < 0 < high or low == high:
        return values
    return _keeping_zeros(values, (values - (low + high) / 2) * 2)


def negative(values: torch.Tensor) -> torch.Tensor:
    low, high = _bounds(values)
    if low == high:
        return -values.abs()
    width = min(high - low, 2.0)
    return _keeping_zeros(values, (values - high) * (width / (high - low)) - width / 16)


def nudged(values: torch.Tensor) -> torch.Tensor:
    """Raises the largest value, and leaves the rest as a cache last saw it."""
    low, high = _bounds(values)
    return values.masked_fill(values == high, high + (high - low) / 4)


def _scaled(factor: float) -> Change:
    return lambda values: values * factor


# A variant is made in steps. Each step takes the first of its changes that the reference accepts.
RECIPES: dict[str, Sequence[Sequence[Change]]] = {
    "signed": [[signed]],
    "negative": [[negative]],
    # Far smaller, and tanh written with exp, as Triton kernels do, would be refused.
    "small": [[signed], [_scaled(1 / 16)]],
    # exp overflows float32 at 89.
    "large": [[signed], [_scaled(128), _scaled(16), _scaled(4)]],
}


def apply(change: Change, inputs: Inputs, names: Iterable[str]) -> Inputs:
    chosen = set(names)

    def visit(name: str, value: torch.Tensor) -> torch.Tensor:
        return tensors.strided(change(value), value.stride()) if name in chosen else value

    return tensors.map_inputs(visit, inputs)


def continuous_names(inputs: Inputs) -> list[str]:
    return [k for k, v in tensors.named_inputs(inputs).items() if tensors.is_continuous(v)]


def make(variant: str, inputs: Inputs, is_valid: Callable[[Inputs], bool]) -> Inputs | None:
    """None if the reference accepts no form of the variant."""
    names = continuous_names(inputs)
    # All inputs at once; failing that one by one, as when one of them is a variance.
    groups = [[name] for name in names] if len(names) > 1 else []
    changed = False
    for changes in RECIPES[variant]:
        changed = False
        for group in [names, *groups]:
            attempts = (apply(change, inputs, group) for change in changes)
            if (attempt := next(filter(is_valid, attempts), None)) is not None:
                inputs, changed = attempt, True
                if group is names:
                    break
    return inputs if changed else None
