"""The rule of selection.h for Triton kernels: from slots to blocks, and from tokens to cache rows.

Every index that comes from a tensor is checked before it is used in an address.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def slot_blocks(
    topk, num_blocks, query, slot, FRONT: tl.constexpr, CHOSEN: tl.constexpr, NEAR: tl.constexpr
):
    """Each slot's block as int64, or -1 if the slot is empty or past the last."""
    slots: tl.constexpr = FRONT + CHOSEN + NEAR
    is_near = slot >= FRONT + CHOSEN
    is_chosen = (slot >= FRONT) & ~is_near
    chosen = tl.load(topk + query * CHOSEN + (slot - FRONT), mask=is_chosen, other=0)
    visible = tl.load(num_blocks + query).to(tl.int64)
    block = tl.where(is_near, visible - (slots - slot), tl.where(is_chosen, chosen, slot))
    return tl.where((block >= tl.where(is_near, FRONT, 0)) & (block < visible), block, -1)


@triton.jit
def cache_rows(page_list, position, end, max_pages, pages, PAGE_SIZE: tl.constexpr):
    """The cache row of each position from 0 to before `end` that is on a page; otherwise -1."""
    real = (position >= 0) & (position < end)
    position = tl.where(real, position, 0).to(tl.int32)
    entry = position // PAGE_SIZE
    page = tl.load(page_list + entry, mask=real & (entry < max_pages), other=-1)
    real = (page >= 0) & (page < pages)
    return tl.where(real, tl.where(real, page, 0) * PAGE_SIZE + position % PAGE_SIZE, -1)
