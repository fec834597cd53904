"""Merges attention results that were each computed over a part of the rows."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

_PROGRAM_ELEMENTS = 1024
_MAX_PARTS = 16  # That a program reads at once.


@triton.jit(do_not_specialize=["parts", "rows"])
def _merge(
    partial, log_sum, out, parts, rows,
    RANK: tl.constexpr, COLUMNS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    exponent, total, merged = -3e38, 0.0, tl.zeros([COLUMNS], tl.float32)
    for first in range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS)
        index = part.to(tl.int64) * rows + row
        logs = tl.load(log_sum + index, mask=part < parts, other=float("-inf"))
        inside = (part < parts)[:, None] & (column < RANK)[None, :]
        values = tl.load(partial + index[:, None] * RANK + column[None, :], mask=inside, other=0.0)
        raised = tl.maximum(exponent, tl.max(logs))
        rescale, shares = tl.exp2(exponent - raised), tl.exp2(logs - raised)
        total = total * rescale + tl.sum(shares)
        merged = merged * rescale + tl.sum(shares[:, None] * values, axis=0)
        exponent = raised
    merged = merged / tl.where(total == 0, 1.0, total)
    tl.store(out + row * RANK + column, merged.to(out.dtype.element_ty), mask=column < RANK)


def merge(partial: Tensor, log_sum: Tensor, out: Tensor) -> None:
    """`partial` is `[parts, rows, rank]`, and `log_sum` the log2 of each softmax denominator."""
    parts, rows, rank = partial.shape
    at_once = min(1 << (parts - 1).bit_length(), _MAX_PARTS)
    columns = _PROGRAM_ELEMENTS // at_once
    grid = (rows, -(-rank // columns))
    _merge[grid](partial, log_sum, out, parts, rows, rank, columns, at_once, num_warps=2)
