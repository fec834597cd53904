"""Turns block scores into the `topk` that select_kv and selected_attention take."""

import torch
from torch import Tensor

from moekit.kernels.base.torch import modes
from moekit.kernels.base.torch.checks import FLOATS, check_shape
from moekit.kernels.sparse_kv._selection import check_axes, check_integer

# One program holds a query's scores and passes over them once for each block that it chooses.
_MAX_FUSED_BLOCKS, _MAX_FUSED_COUNT = 16384, 64


def choose_blocks(
    scores: Tensor, num_blocks: Tensor, count: int, *, front: int, near: int
) -> Tensor:
    """Returns each query's `count` best blocks, best first, as int32 `[B, S, count]`.

    `scores` is `[B, S, blocks]`. The first `front` and last `near` of the query's `num_blocks`
    blocks have slots of their own and are left out, as is everything later. Ties go to the lower
    index, NaN counts as -inf, and -1 pads the result.
    """
    check_axes("scores", scores, ("batch", "queries", "blocks"), FLOATS)
    check_axes("num_blocks", num_blocks, ("batch", "queries"), (torch.int32,), scores.device)
    check_shape("num_blocks", num_blocks, scores.shape[:2])
    for name, value in (("count", count), ("front", front), ("near", near)):
        check_integer(name, value, minimum=0)
    choose = _choose_op if modes.needs_dispatcher(scores, num_blocks) else _choose
    return choose(scores.detach(), num_blocks, count, front, near)


def _choose(scores: Tensor, num_blocks: Tensor, count: int, front: int, near: int) -> Tensor:
    fits = scores.shape[2] <= _MAX_FUSED_BLOCKS and 0 < count <= _MAX_FUSED_COUNT
    if scores.is_cuda and scores.numel() and fits:
        from moekit.kernels.sparse_kv.triton._choose import choose

        with torch.cuda.device(scores.device):
            return choose(scores, num_blocks, count, front, near)
    return _choose_in_torch(scores, num_blocks, count, front, near)


def _choose_in_torch(
    scores: Tensor, num_blocks: Tensor, count: int, front: int, near: int
) -> Tensor:
    # torch.topk breaks ties as it likes, so each key is a score's rank followed by its index.
    block = torch.arange(scores.shape[2], device=scores.device)
    values = torch.where(scores.isnan(), -torch.inf, scores.float())
    magnitude = values.abs().view(torch.int32).long()
    keys = torch.where(values < 0, -magnitude, magnitude) * 2**32 - block
    excluded = torch.iinfo(torch.int64).min
    keys.masked_fill_((block < front) | (block + near >= num_blocks[..., None]), excluded)
    best, blocks = keys.topk(min(count, scores.shape[2]))
    topk = num_blocks.new_full((*num_blocks.shape, count), -1)
    topk[..., : blocks.shape[2]] = blocks.masked_fill_(best == excluded, -1)
    return topk


_choose_op = torch.library.custom_op("moekit::choose_blocks", _choose, mutates_args=())


@_choose_op.register_fake
def _choose_fake(scores: Tensor, num_blocks: Tensor, count: int, front: int, near: int) -> Tensor:
    return num_blocks.new_empty((*num_blocks.shape, count))
