"""Guesses from the pattern of an error what went wrong."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from moekit.tools.verify.options import Job
from moekit.tools.verify.reference_process.tolerance import Finding
from moekit.tools.verify.shared import tensors, triton_source

_BY_TRIAL = {
    "signed": "it is right only for inputs of one sign, such as those of torch.rand",
    "negative": "it assumes a value above zero, as when a maximum or a masked load starts from 0",
    "small": "it fails on small inputs: look for a missing or different epsilon",
    "large": "it fails on large inputs: an overflow, or exp without subtracting the maximum",
    "nudged": "it misses a change to one input value: look for a cache",
    "late": "it was right at first: look for state that it keeps between calls, or a race",
}
# Errors of a lower precision are below the first, and in most elements above the second.
_ROUNDING_AT_MOST = 0.03
_ROUNDING_AT_LEAST = 2e-6
_FEW = 0.2
# More elements add nothing to a guess.
_LOOKED_AT = 1 << 20


@dataclasses.dataclass(frozen=True)
class Context:
    """`previous` is the last call's output, condensed."""

    job: Job
    trial: str
    inputs: Iterable[Tensor]
    previous: Tensor | None
    unmatched: Sequence[str]


def is_zero(values: Tensor) -> bool:
    return not any(tensors.widened(chunk).any() for [chunk] in tensors.chunks(values))


def likely_cause(actual: Tensor, expected: Tensor, finding: Finding, context: Context) -> str:
    if actual.dtype != expected.dtype:
        return "the output is allocated in another type, or not cast back"
    if actual.shape != expected.shape:
        same_size = actual.numel() == expected.numel()
        return "a missing reshape, squeeze or keepdim" if same_size else "a wrong output size"
    if _holds_poison(actual, expected):
        return "it returns or reads memory that it never wrote, which was filled with poison"
    if context.previous is not None and tensors.identical(
        tensors.condensed(actual), context.previous
    ):
        if is_zero(actual):
            return "it returns only zeros"
        return "it returned the last call's output: it caches results, or ignores an input"
    for value in context.inputs:
        if tensors.identical(actual, value):
            return "it returns its input unchanged"

    errors = finding.comparison
    slight = expected.dtype == torch.float32 and errors.row_error < _ROUNDING_AT_MOST
    if (
        slight
        and context.trial not in ("small", "late")
        and (cause := _precision(actual, expected, context))
    ):
        return cause
    if context.trial in _BY_TRIAL:
        return _BY_TRIAL[context.trial]
    return _pattern(actual, expected, finding, context)


def _holds_poison(actual: Tensor, expected: Tensor) -> bool:
    def poisoned(tensor: Tensor) -> Tensor:
        raw = tensors.bits(tensor).view(torch.uint8)
        return (raw.view(-1, tensor.element_size()) == 0xFF).all(dim=1)

    return actual.element_size() > 1 and any(
        (poisoned(theirs) & ~poisoned(ours)).any()
        for theirs, ours in tensors.chunks(actual, expected)
    )


def _precision(actual: Tensor, expected: Tensor, context: Context) -> str | None:
    ours, theirs = next(tensors.chunks(expected, actual, limit=_LOOKED_AT))
    relative = ((theirs - ours) / ours).abs()[ours != 0]
    if not relative.numel() or not relative.median() > _ROUNDING_AT_LEAST:
        return None
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(theirs.to(dtype).float(), theirs):
            return f"it computes a float32 task in half precision: every value fits {dtype}"
    options, path = context.job.options, context.job.candidate
    if options.allow_tf32:
        return "an error everywhere, beyond TF32's: half precision, or an approximate formula"
    if options.device != "cpu" and (line := triton_source.default_precision_dot(path)):
        return (
            f"TF32: tl.dot (line {line}) keeps 10 bits of float32 inputs by default. "
            'Give it input_precision="ieee", or accept that with --allow_tf32'
        )
    return (
        "a small error everywhere: half precision inside, an approximate formula, or TF32, which "
        "Triton's float32 dot uses by default and --allow_tf32 accepts"
    )


def _pattern(actual: Tensor, expected: Tensor, finding: Finding, context: Context) -> str:
    wide = torch.complex64 if expected.is_complex() else torch.float32

    def pairs(guess: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Chunks of both, with zeros where the reference is not finite."""
        for theirs, ours in tensors.chunks(guess, expected):
            finite = ours.to(wide).isfinite()
            yield torch.where(finite, theirs.to(wide), 0), torch.where(finite, ours.to(wide), 0)

    if tensors.count(lambda a, b: a.to(wide).isfinite() != b.to(wide).isfinite(), actual, expected):
        return "an overflow, a division by zero, or a read of memory that nothing wrote"
    if is_zero(actual):
        return "it returns only zeros"
    limit = finding.tolerance.element if finding.tolerance else 0.0
    sums = actual.new_zeros(3, dtype=torch.float32)
    for theirs, ours in pairs(actual):
        sums += torch.stack([theirs.abs().sum(), ours.abs().sum(), ours.abs().square().sum()])
    their_sum, our_sum, squares = sums
    rms = math.sqrt(float(squares) / expected.numel())

    def misses(guess: Tensor, divisor: float = 1.0) -> Iterator[Tensor]:
        for theirs, ours in pairs(guess):
            yield ((theirs / divisor - ours).abs() > limit * (ours.abs() + rms)).flatten()

    count, start, ends = 0, 0, []
    for bad in misses(actual):
        if len(places := bad.nonzero()[:, 0]):
            count += len(places)
            ends += (start + places[[0, -1]]).tolist()
        start += len(bad)
    if 0 < count <= _FEW * expected.numel():
        first, last = (list(map(int, np.unravel_index(ends[i], actual.shape))) for i in (0, -1))
        return (
            f"only {count} of {expected.numel()} elements are off, from {first} to {last}: look at "
            "masks, tails and the grid"
            + ("" if expected.is_floating_point() else ", and at how ties are broken")
        )
    is_square = actual.dim() > 1 and actual.shape[-1] == actual.shape[-2]
    if is_square and not any(bad.any() for bad in misses(actual.mT)):
        return "the output is transposed"
    factor = float(their_sum / our_sum)
    may_be_scaled = actual.numel() > 1 and expected.is_floating_point()
    if may_be_scaled and not any(bad.any() for bad in misses(actual, factor)):
        return f"every value is {factor:.6g} times the right one: look for a scale or a divisor"
    if context.unmatched:
        return f"it has no counterpart to the reference's {', '.join(context.unmatched[:4])}"
    return "it computes another function: look at the formula, the indexing and the strides"
