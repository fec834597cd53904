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


# Both were chosen by the error of Granite's products on text of another kind. An MLP's intermediate
# values are sparse, and which of them are active depends far more on the subject.
HIDDEN = Shrinkage(0.35, 0.03, 0.25)
INTERMEDIATE = Shrinkage(0.4, 0.5, 2.0)


def estimate(inputs: torch.Tensor, shrinkage: Shrinkage) -> torch.Tensor | None:
    """A positive definite matrix, of no particular scale. None if most of the inputs are zero."""
    tokens, columns = inputs.shape
    lengths = torch.linalg.vector_norm(inputs, dim=1, keepdim=True)
    if not (median := lengths.median()):
        return None
    typical = (inputs / lengths.div(_TYPICAL_LENGTH).clamp(min=median)).square_().sum(0)
    inputs = inputs / lengths.div(_MAX_LENGTH).clamp(min=median)
    hessian = (inputs.T @ inputs).mul_(1 - shrinkage.diagonal)
    damping = shrinkage.damping + shrinkage.scarcity * columns / tokens
    hessian.diagonal().add_(shrinkage.diagonal * typical + damping * typical.mean())
    return hessian
