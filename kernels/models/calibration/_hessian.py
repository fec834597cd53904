"""Estimates the second moment of a matrix's inputs on any text, from its inputs on one text."""

from typing import NamedTuple

import torch

# Multiples of the median input's length. A few tokens, such as a sequence's first, can be a
# thousand times longer. They must not set the damping for the rest, nor upset the factorisation.
_TYPICAL_LENGTH, _MAX_LENGTH = 4, 32


class Shrinkage(NamedTuple):
    """How little the sample is trusted.

    `diagonal` is the share of each entry off the diagonal that is dropped. The mean of the diagonal
    is then added to it `damping + scarcity * columns / tokens` times.
    """

    diagonal: float
    damping: float
    scarcity: float


# These were chosen by the error of Granite's products on text of another kind. An MLP's
# intermediate values are sparse, and which of them are active depends far more on the subject.
HIDDEN = Shrinkage(0.35, 0.03, 0.25)
INTERMEDIATE = Shrinkage(0.4, 0.5, 2.0)
_ROUTED = Shrinkage(0.45, 0.12, 0.0)
# The layer's Hessian counts for as much as this many of an expert's own tokens for each column.
_LAYER_TOKENS = 0.5
# The share of the mean over all rows in each row's squared sensitivity.
_ROW_DAMPING = 0.3


def _limited(inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The inputs cut to `_MAX_LENGTH`, and their columns' sums of squares at `_TYPICAL_LENGTH`."""
    lengths = torch.linalg.vector_norm(inputs, dim=1, keepdim=True)
    if not (median := lengths.median()):
        return None
    typical = (inputs / lengths.div(_TYPICAL_LENGTH).clamp(min=median)).square_().sum(0)
    return inputs / lengths.div(_MAX_LENGTH).clamp(min=median), typical


def estimate(inputs: torch.Tensor, shrinkage: Shrinkage) -> torch.Tensor | None:
    """A positive definite matrix, or None if most of the inputs are zero.

    Before the damping, typical inputs give its diagonal a mean of 1.
    """
    tokens, columns = inputs.shape
    if (limited := _limited(inputs)) is None:
        return None
    inputs, typical = limited
    hessian = (inputs.T @ inputs).mul_((1 - shrinkage.diagonal) / typical.mean())
    damping = shrinkage.damping + shrinkage.scarcity * columns / tokens
    hessian.diagonal().add_(shrinkage.diagonal * typical / typical.mean() + damping)
    return hessian


def of_expert(inputs: torch.Tensor, slopes: torch.Tensor, layer: torch.Tensor) -> torch.Tensor:
    """The Hessian of an expert's gate and up, shrunk towards that of the whole `layer`.

    `slopes` is [tokens, rows]: how far an error in each product moves the layer's output. They give
    most weight to the few tokens, such as a sequence's first, that have huge outputs.
    """
    tokens, columns = inputs.shape
    own = estimate(inputs * torch.linalg.vector_norm(slopes, dim=1, keepdim=True), _ROUTED)
    return layer if own is None else layer.lerp(own, tokens / (tokens + _LAYER_TOKENS * columns))


def sensitivities(slopes: torch.Tensor) -> torch.Tensor:
    """Each row's root mean square slope, of no particular scale."""
    if (limited := _limited(slopes)) is None:
        return torch.ones_like(slopes[0])
    squares = limited[0].square_().sum(0)
    return squares.lerp(limited[1].mean(), _ROW_DAMPING).sqrt()
