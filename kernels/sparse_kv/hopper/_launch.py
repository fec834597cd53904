"""Launches the CUDA kernel of attention.cuh."""

import functools
import math
from pathlib import Path

import torch
from torch import Tensor

from moekit.kernels.base.cuda.library import Library, address, fields
from moekit.kernels.formats import DTYPE_CODES
from moekit.kernels.sparse_kv._selection import NativeSelection, Selection
from moekit.kernels.sparse_kv.hopper._plan import Plan, quickest

# As in layout.cuh.
_RANK, _ROPE = 512, 64
_TILE_ROWS = 64
_MAX_SEGMENTS, _MAX_SLOTS = 128, 18432

_MIN_SEGMENT_ROWS = 8  # The period of the shared-memory swizzle.
_MAX_CLUSTER = 8
_ALIGNMENT = 16

LIBRARY = Library(
    Path(__file__).parents[1] / "libhopper_attention.so",
    resident_clusters=fields(ints="cluster count"),
    attend=[("selection", NativeSelection), *fields(
        "q latent rope out partial log_sum", int64s="latent_stride rope_stride",
        ints="group block_heads segment_rows split_segments cluster clusters dtype",
        floats="scale_log2",
    )],
)  # fmt: skip


@functools.cache
def _resident_clusters(device: int) -> dict[int, int]:
    """How many clusters of each size the device runs at once."""
    sizes = range(1, _MAX_CLUSTER + 1)
    calls = [LIBRARY.query("resident_clusters", device, cluster=size) for size in sizes]
    return {call.cluster: call.count for call in calls if call.count}


@functools.cache
def _device_declines(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) != (9, 0):
        return "needs a GPU of compute capability 9.0"
    return LIBRARY.declines(lambda: _resident_clusters(device.index))


def _segment_rows(selection: Selection) -> int:
    return math.gcd(_TILE_ROWS, selection.run_rows)


def declines(selection: Selection) -> str | None:
    """Why this kernel cannot do the call, or None."""
    if reason := _device_declines(selection.device):
        return reason
    if (selection.rank, selection.rope) != (_RANK, _ROPE):
        return f"needs rank {_RANK} and rope {_ROPE}"
    if _segment_rows(selection) < _MIN_SEGMENT_ROWS:
        return f"needs block_len and page_size to be multiples of {_MIN_SEGMENT_ROWS}"
    if selection.slots > _MAX_SLOTS:
        return f"takes at most {_MAX_SLOTS} blocks a query"
    for cache in (selection.kv_cache, selection.rope_cache):
        stride = cache.stride(0)
        if cache.data_ptr() % _ALIGNMENT or stride * 2 % _ALIGNMENT or stride < cache.shape[1]:
            return f"needs separate cache rows, aligned to {_ALIGNMENT} bytes"
    return None


@functools.lru_cache(maxsize=4096)
def _plan(device: int, selections: int, group: int, tiles: int, max_split_tiles: int) -> Plan:
    return quickest(_resident_clusters(device), selections, group, tiles, max_split_tiles)


def attend(q: Tensor, selection: Selection, scale: float, plan: Plan | None = None) -> Tensor:
    q = q.contiguous()
    if q.data_ptr() % _ALIGNMENT:
        q = q.clone()
    batch, queries, heads, _ = q.shape
    device, group = q.get_device(), heads // selection.kv_heads
    segment_rows = _segment_rows(selection)
    tile_segments = _TILE_ROWS // segment_rows
    tiles = math.ceil(selection.rows_per_head / _TILE_ROWS)
    selections = batch * queries * selection.kv_heads
    best = _plan(device, selections, group, tiles, _MAX_SEGMENTS // tile_segments)
    cluster, clusters, block_heads = plan or best
    split_segments = math.ceil(tiles / (cluster * clusters)) * tile_segments

    out = q.new_empty((batch, queries, heads, _RANK))
    partial = log_sum = None
    if clusters > 1:
        partial = q.new_empty((clusters, batch * queries * heads, _RANK), dtype=torch.float32)
        log_sum = partial.new_empty(partial.shape[:2])
    latent, rope = selection.kv_cache, selection.rope_cache
    LIBRARY.call(
        "attend", device, selection=bytes(selection.native()), q=q.data_ptr(),
        latent=latent.data_ptr(), rope=rope.data_ptr(), out=out.data_ptr(),
        partial=address(partial), log_sum=address(log_sum), latent_stride=latent.stride(0),
        rope_stride=rope.stride(0), group=group, block_heads=min(block_heads, group),
        segment_rows=segment_rows, split_segments=split_segments, cluster=cluster,
        clusters=clusters, dtype=DTYPE_CODES[q.dtype], scale_log2=scale * math.log2(math.e),
    )  # fmt: skip
    if partial is not None and log_sum is not None:
        from moekit.kernels.sparse_kv.triton._merge import merge

        merge(partial, log_sum, out)
    return out
