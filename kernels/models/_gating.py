"""Finds what a transformers experts module computes, by running its gate on a probe."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from moekit.kernels.checkpoints import Gating
from moekit.kernels.formats import ACTIVATIONS, UNGATED
from moekit.kernels.formats.gating import activate
from moekit.kernels.models._accounting import ignored_parts, ignored_setting


class UnsupportedModelError(ValueError):
    """The model's experts compute something that moekit does not."""


def is_experts(module: torch.nn.Module) -> bool:
    """Whether the module follows transformers' experts interface."""
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "_apply_gate"))


def find_gating(module: Any) -> Gating:
    """Names and flags would miss a clamp or a changed constant; the module's own output cannot."""
    name = type(module).__name__
    if parts := ignored_parts(module):
        raise UnsupportedModelError(f"{name} has what moekit does not run: {', '.join(parts)}")
    if problem := ignored_setting(getattr(module, "config", None)):
        raise UnsupportedModelError(problem)
    if module.has_gate:
        return match_gate(module, module._apply_gate)
    values = _probe_values()
    with torch.no_grad(), contextlib.suppress(RuntimeError):
        if torch.allclose(module.act_fn(values.clone()), activate(values, values, UNGATED)):
            return Gating(UNGATED, interleaved=False)
    raise UnsupportedModelError(f"{name} has no gate, and its activation is not ReLU squared")


def match_gate(module: Any, apply_gate: Callable[[torch.Tensor], torch.Tensor]) -> Gating:
    """`apply_gate` maps the module's fused gate and up projections to its intermediate."""
    gate, up = torch.meshgrid(_probe_values(), _probe_values(), indexing="ij")
    results = {}
    with torch.no_grad(), contextlib.suppress(RuntimeError):  # A gate may have weights of its own.
        for interleaved in (False, True):
            probe = torch.stack([gate, up], dim=2 if interleaved else 1).flatten(1)
            if (result := apply_gate(probe)).shape == up.shape:
                results[interleaved] = result / up
    for activation in _candidates(module):
        wanted = activate(gate, up, activation) / up
        for interleaved, result in results.items():
            if torch.allclose(result, wanted, rtol=1e-6, atol=1e-6):
                return Gating(activation, interleaved)
    raise UnsupportedModelError(
        f"{type(module).__name__} gates its experts in a way that moekit does not implement (it "
        f"has {', '.join(ACTIVATIONS)}, and SiLU with limits or caps)"
    )


def _probe_values() -> torch.Tensor:
    """From where the GELUs differ to beyond any plausible clamp."""
    magnitudes = torch.logspace(-2, 6, 33, dtype=torch.float64, device="cpu")
    return torch.cat([-magnitudes, magnitudes])


def _candidates(module: Any) -> Iterator[str]:
    """The table's rows, then the known forms of SiLU with each number that the module holds."""
    yield from ACTIVATIONS
    held = (value for part in module.modules() for value in vars(part).values())
    numbers = sorted({n for n in held if type(n) in (int, float) and 1e-6 <= n <= 1e6})
    for limit in numbers:
        yield f"silu(limit={limit:.9g})"
        yield f"silu(limit={limit:.9g},gate_limit={_inverse_silu(limit):.9g})"
    for first, second in itertools.product(numbers, repeat=2):
        yield f"silu(scale={first:.9g},limit={second:.9g},up_offset=1)"
        yield f"silu(gate_cap={first:.9g},up_cap={second:.9g})"


def _inverse_silu(value: float) -> float:
    """SiLU rises wherever it is positive, so a clamp after it equals a clamp before it, here."""
    gate = value
    for _ in range(40):  # Each turn leaves at most 1/e of the error.
        gate = value * (1 + math.exp(-gate))
    return gate
