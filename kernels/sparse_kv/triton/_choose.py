"""choose_blocks in one launch. Torch needs a dozen, which take longer than the attention."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["blocks", "count", "front", "near"])
def _choose(scores, num_blocks, topk, blocks, count, front, near, BLOCKS: tl.constexpr):
    excluded: tl.constexpr = -(2**31)
    query = tl.program_id(0).to(tl.int64)
    block = tl.arange(0, BLOCKS)
    values = tl.load(scores + query * blocks + block, mask=block < blocks, other=0.0).to(tl.float32)
    end = tl.minimum(tl.load(num_blocks + query).to(tl.int64) - near, blocks)
    # Integers in the order of the floats, which leaves a value below -inf for `excluded`.
    bits = tl.where(values == values, values, float("-inf")).to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    keys = tl.where((block >= front) & (block < end), keys, excluded)
    for place in range(count):
        best = tl.max(keys)
        winner = tl.min(tl.where(keys == best, block, BLOCKS))
        tl.store(topk + query * count + place, tl.where(best == excluded, -1, winner))
        keys = tl.where(block == winner, excluded, keys)


def choose(scores: Tensor, num_blocks: Tensor, count: int, front: int, near: int) -> Tensor:
    batch, queries, blocks = scores.shape
    topk = num_blocks.new_empty((batch, queries, count))
    padded = max(1 << (blocks - 1).bit_length(), 256)
    _choose[(batch * queries,)](
        scores.contiguous(), num_blocks.contiguous(), topk, blocks, count, front, near, padded,
        num_warps=max(padded // 1024, 1),
    )  # fmt: skip
    return topk
