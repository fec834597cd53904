"""Launches the CUDA kernel in hopper/."""

import ctypes
import functools
import math
from pathlib import Path

import torch
from torch import Tensor

from moekit.kernels.sparse_kv._hopper_plan import Plan, quickest
from moekit.kernels.sparse_kv._selection import NativeSelection, Selection

# As in hopper/layout.cuh.
_RANK, _ROPE = 512, 64
_TILE_ROWS = 64
_MAX_SEGMENTS, _MAX_SLOTS = 128, 18432

_MIN_SEGMENT_ROWS = 8  # The period of the shared-memory swizzle.
_MAX_CLUSTER = 8
_ALIGNMENT = 16


class _Problem(ctypes.Structure):
    """`Problem` of hopper/layout.cuh."""

    _fields_ = (
        ("selection", NativeSelection),
        *((name, ctypes.c_void_p) for name in ("q", "latent", "rope", "out", "partial", "log_sum")),
        *((name, ctypes.c_int64) for name in ("latent_stride", "rope_stride")),
        *((name, ctypes.c_int32) for name in ("group", "block_heads", "segment_rows")),
        *((name, ctypes.c_int32) for name in ("split_segments", "cluster", "clusters")),
        ("is_bf16", ctypes.c_int32),
        ("scale_log2", ctypes.c_float),
    )


@functools.cache
def _library() -> ctypes.CDLL | None:
    path = Path(__file__).with_name("libhopper_attention.so")
    if not path.exists():
        return None
    library = ctypes.CDLL(str(path))
    library.moekit_attend.argtypes = (ctypes.POINTER(_Problem), ctypes.c_int, ctypes.c_void_p)
    library.moekit_attend.restype = library.moekit_resident_clusters.restype = ctypes.c_char_p
    return library


def _call(function: str, *arguments: object) -> None:
    if error := getattr(_library(), function)(*arguments):
        raise RuntimeError(f"selected_attention's CUDA kernel: {error.decode()}")


@functools.cache
def _resident_clusters(device: int) -> dict[int, int]:
    """How many clusters of each size the current device, whose index is `device`, runs at once."""
    counts = {}
    for size in range(1, _MAX_CLUSTER + 1):
        count = ctypes.c_int()
        _call("moekit_resident_clusters", size, ctypes.byref(count))
        if count.value:
            counts[size] = count.value
    return counts


@functools.cache
def _device_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) != (9, 0):
        return "needs a GPU of compute capability 9.0"
    if _library() is None:
        return "was not built: install moekit where nvcc is present"
    try:
        _resident_clusters(device.index)
    except RuntimeError as error:  # Such as a driver older than the nvcc that built the library.
        return f"cannot start: {error}"
    return None


def _segment_rows(selection: Selection) -> int:
    return math.gcd(_TILE_ROWS, selection.run_rows)


def obstacle(selection: Selection) -> str | None:
    """Why this kernel cannot do the call, or None."""
    if reason := _device_obstacle(selection.device):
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
    device, group = q.device.index, heads // selection.kv_heads
    segment_rows = _segment_rows(selection)
    tile_segments = _TILE_ROWS // segment_rows
    tiles = math.ceil(selection.rows_per_head / _TILE_ROWS)
    selections = batch * queries * selection.kv_heads
    best = _plan(device, selections, group, tiles, _MAX_SEGMENTS // tile_segments)
    cluster, clusters, block_heads = plan or best
    split_segments = math.ceil(tiles / (cluster * clusters)) * tile_segments

    out = q.new_empty((batch, queries, heads, _RANK))
    parts = []
    if clusters > 1:
        rows = batch * queries * heads
        shapes = ((clusters, rows, _RANK), (clusters, rows))
        parts = [q.new_empty(shape, dtype=torch.float32) for shape in shapes]
    problem = _Problem(
        selection.native(),
        *(q.data_ptr(), selection.kv_cache.data_ptr(), selection.rope_cache.data_ptr()),
        out.data_ptr(),
        *([part.data_ptr() for part in parts] or [0, 0]),
        *(selection.kv_cache.stride(0), selection.rope_cache.stride(0)),
        *(group, min(block_heads, group), segment_rows, split_segments, cluster, clusters),
        q.dtype == torch.bfloat16,
        scale * math.log2(math.e),
    )
    _call("moekit_attend", problem, device, torch.cuda.current_stream(device).cuda_stream)
    if parts:
        from moekit.kernels.sparse_kv._triton_merge import merge

        merge(parts[0], parts[1], out)
    return out
