"""Finds what a transformers experts module computes, by running its gate on a probe."""

from typing import Any

import torch

from moekit.kernels.checkpoints import Gating
from moekit.kernels.formats import ACTIVATIONS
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
    if not module.has_gate:
        raise UnsupportedModelError(f"{name} has no gate projection; moekit runs gated experts")
    # Every pairing of these, from where the GELUs differ to beyond any plausible clamp.
    magnitudes = torch.logspace(-2, 6, 33, dtype=torch.float64, device="cpu")
    values = torch.cat([-magnitudes, magnitudes])
    gate, up = torch.meshgrid(values, values, indexing="ij")
    for interleaved in (False, True):
        probe = torch.stack([gate, up], dim=2 if interleaved else 1).flatten(1)
        try:
            with torch.no_grad():
                result = module._apply_gate(probe)
        except RuntimeError:  # A gate with weights of its own does not take the probe.
            break
        for activation in ACTIVATIONS:
            if result.shape == up.shape and torch.allclose(
                result / up, activate(gate, up, activation) / up, rtol=1e-6, atol=1e-6
            ):
                return Gating(activation, interleaved)
    problem = f"{name} gates its experts in a way that moekit does not implement"
    raise UnsupportedModelError(f"{problem} (it has {', '.join(ACTIVATIONS)})")
