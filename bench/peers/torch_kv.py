"""The gather and the attention of selected KV blocks, in plain torch.

These get the easiest job: the benchmark's inputs have no holes and its attention no repeats, so
they build no mask and count no rows, while moekit's kernels still check every index.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def gather(
    topk: Tensor,
    num_blocks: Tensor,
    kv_cache: Tensor,
    rope_cache: Tensor,
    block_table: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    page_size: int,
    block_len: int,
    front: int,
    near: int,
) -> None:
    """Vectorised indexing for one KV head, into `k` and `v`."""

    def count(start: int, end: int) -> Tensor:
        return torch.arange(start, end, device=topk.device)

    first = count(0, front).expand(*num_blocks.shape, front)
    blocks = torch.cat([first, topk, num_blocks[..., None] + count(-near, 0)], dim=-1)
    positions = (blocks[..., None] * block_len + count(0, block_len)).flatten(1)
    pages = block_table.gather(1, positions // page_size)
    rows = (pages * page_size + positions % page_size).flatten()
    if torch.compiler.is_compiling():
        # Inductor takes no out=, but fuses the copies.
        v.copy_(kv_cache[rows])
        k.copy_(torch.cat([kv_cache[rows], rope_cache[rows]], dim=1))
    else:
        torch.index_select(kv_cache, 0, rows, out=v)
        torch.cat([v, rope_cache.index_select(0, rows)], dim=1, out=k)


def _matmul(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = torch.baddbmm(k[:, :1, :1], q, k.mT, beta=0, alpha=q.shape[-1] ** -0.5)
    return scores.softmax(-1) @ v


def _matmul_on_keys(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The values are the keys' leading columns, which the first product left in the cache."""
    return _matmul(q, k, k[..., : v.shape[-1]])


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The heads go where the queries usually do, so that they share the keys."""
    return scaled_dot_product_attention(q[:, None], k[:, None], v[:, None])[:, 0]


# Each takes [B, heads, width], [B, rows, width] and [B, rows, rank].
ATTENTIONS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "matmul": _matmul,
    "matmul on k": _matmul_on_keys,
    "sdpa": _sdpa,
}
