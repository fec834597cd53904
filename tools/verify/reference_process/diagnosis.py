"""Guesses from the pattern of an error what went wrong."""

import dataclasses
from collections.abc import Iterable, Sequence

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
_LOOKED_AT = 1 << 24


@dataclasses.dataclass(frozen=True)
class Context:
    job: Job
    trial: str
    inputs: Iterable[Tensor]
    previous: Tensor | None
    unmatched: Sequence[str]


def likely_cause(actual: Tensor, expected: Tensor, finding: Finding, context: Context) -> str:
    if actual.dtype != expected.dtype:
        return "the output is allocated in another type, or not cast back"
    if actual.shape != expected.shape:
        same_size = actual.numel() == expected.numel()
        return "a missing reshape, squeeze or keepdim" if same_size else "a wrong output size"
    if _holds_poison(actual, expected):
        return "it returns or reads memory that it never wrote, which was filled with poison"
    if context.previous is not None and tensors.identical(actual, context.previous):
        if not actual.double().any():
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
        raw = tensor.flatten().contiguous().view(torch.uint8)
        return (raw.view(-1, tensor.element_size()) == 0xFF).all(dim=1)

    return actual.element_size() > 1 and bool((poisoned(actual) & ~poisoned(expected)).any())


def _precision(actual: Tensor, expected: Tensor, context: Context) -> str | None:
    ours, theirs = expected.flatten()[:_LOOKED_AT], actual.flatten()[:_LOOKED_AT]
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
    theirs, ours = actual.to(wide), expected.to(wide)
    if not torch.equal(theirs.isfinite(), ours.isfinite()):
        return "an overflow, a division by zero, or a read of memory that nothing wrote"
    if not theirs.any():
        return "it returns only zeros"
    finite = ours.isfinite()
    theirs, ours = theirs * finite, torch.where(finite, ours, 0)
    limit = finding.tolerance.element if finding.tolerance else 0.0

    def misses(guess: Tensor) -> Tensor:
        return (guess - ours).abs() > limit * (ours.abs() + ours.abs().square().mean().sqrt())

    bad = misses(theirs)
    if 0 < (count := int(bad.count_nonzero())) <= _FEW * bad.numel():
        first, last = (index.tolist() for index in bad.nonzero()[[0, -1]])
        return (
            f"only {count} of {bad.numel()} elements are off, from {first} to {last}: look at "
            "masks, tails and the grid"
            + ("" if expected.is_floating_point() else ", and at how ties are broken")
        )
    if ours.dim() > 1 and ours.shape[-1] == ours.shape[-2] and not misses(theirs.mT).any():
        return "the output is transposed"
    factor = float(theirs.abs().sum() / ours.abs().sum())
    if ours.numel() > 1 and expected.is_floating_point() and not misses(theirs / factor).any():
        return f"every value is {factor:.6g} times the right one: look for a scale or a divisor"
    if context.unmatched:
        return f"it has no counterpart to the reference's {', '.join(context.unmatched[:4])}"
    return "it computes another function: look at the formula, the indexing and the strides"
