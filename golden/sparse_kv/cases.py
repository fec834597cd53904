"""The named cases, in the files and layouts that CANN's tests read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from moekit._machine import require_memory
from moekit.golden.arrays import Array, to_dtype
from moekit.golden.case import Case
from moekit.golden.sparse_kv.reference import locate, select_kv, slot_blocks

# The values of input_param.bin, in order.
PARAMETERS = (
    "batch", "queries", "kv_heads", "rank", "rope", "front", "near", "slots", "block_len",
    "page_size",
)  # fmt: skip
# The kernels' leading arguments, in order, and their results.
INPUTS = (
    "topk_tensor", "topk_tensor_shape", "kv_nope_cache", "k_rope_cache", "block_table",
    "actual_seq_len",
)  # fmt: skip
OUTPUTS = ("k_slc_out", "v_slc_out", "kv_slc_actual_seqs")

_DRAW_ELEMENTS = 1 << 20
_INT32_MAX = 2**31 - 1


def arguments(files: Any) -> tuple[list[Array], dict[str, int]]:
    """Returns a case's tensors as the positional and keyword arguments of `select_kv`."""
    sizes = dict(zip(PARAMETERS, map(int, files["input_param"]), strict=True))
    options = {name: sizes[name] for name in ("page_size", "block_len", "front", "near")}
    return [files[name] for name in INPUTS], {**options, "num_kv_heads": sizes["kv_heads"]}


def _uniform(rng: np.random.RandomState, shape: tuple[int, int], dtype: str) -> Array:
    """Uniform in [-1, 1]. Looking 16 random bits up in a table is far quicker than rounding."""
    levels = ((np.arange(2**16) + 0.5) / 2**15 - 1).astype(np.float32).astype(to_dtype(dtype))
    values = np.empty(shape[0] * shape[1], np.uint16)
    for start in range(0, len(values), _DRAW_ELEMENTS):
        part = values[start : start + _DRAW_ELEMENTS]
        bits = rng.randint(0, 2**32, (len(part) + 1) // 2, np.uint32).view(np.uint16)
        np.take(levels.view(np.uint16), bits[: len(part)], out=part, mode="clip")
    return values.view(levels.dtype).reshape(shape)


def _check(sizes: Mapping[str, int], lengths: list[int], dtype: str) -> None:
    for name, value in sizes.items():
        if name not in (*PARAMETERS, "num_blocks"):
            raise ValueError(f"there is no parameter {name!r}")
        minimum = 0 if name in ("rope", "front", "near", "num_blocks") else 1
        if not minimum <= value <= _INT32_MAX:
            raise ValueError(f"{name} must be from {minimum} to {_INT32_MAX}, got {value}")
    if sizes["slots"] < sizes["front"] + sizes["near"]:
        raise ValueError(f"slots must be at least front + near, got {sizes['slots']}")
    if not lengths or not all(type(n) is int and 0 <= n <= _INT32_MAX for n in lengths):
        raise ValueError(f"lengths must be a list of token counts, got {lengths}")
    if sizes["batch"] * (max(lengths) + sizes["page_size"]) >= _INT32_MAX:
        raise ValueError("the cache would have more than 2**31 rows")
    if dtype not in ("float16", "bfloat16"):
        raise ValueError(f"dtype must be float16 or bfloat16, got {dtype!r}")


def _needed_bytes(sizes: Mapping[str, int], lengths: list[int]) -> int:
    """The cache, its table, and the gathered rows with their copies and indices."""
    batch, page_size, heads = sizes["batch"], sizes["page_size"], sizes["kv_heads"]
    owned = [-(-length // page_size) for length in lengths[:batch]]
    pages = sum(owned) * -(-batch // len(owned)) + 1
    row = 2 * (sizes["rank"] + sizes["rope"])
    selected = batch * sizes["queries"] * sizes["slots"] * sizes["block_len"]
    cache = pages * page_size * (heads * row + 16) + 16 * batch * (max(owned) + 1)
    return cache + selected * (heads * (2 * row + 48) + 56)


def draw_inputs(
    rng: np.random.RandomState, *, lengths: list[int], dtype: str, holes: bool, **sizes: int
) -> dict[str, Array]:
    """Draws a case's input files. The parameters are those of `build`."""
    _check(sizes, lengths, dtype)
    require_memory(_needed_bytes(sizes, lengths), "the case")
    batch, queries, page_size = sizes["batch"], sizes["queries"], sizes["page_size"]
    seq_lens = np.resize(lengths, batch)
    tokens_seen = np.maximum(seq_lens[:, None] + np.arange(1 - queries, 1), 0)
    num_blocks = -(-tokens_seen // sizes["block_len"])
    if sizes["num_blocks"]:
        num_blocks[:] = sizes["num_blocks"]
    chosen = sizes["slots"] - sizes["front"] - sizes["near"]
    topk = (rng.uniform(size=(batch, queries, chosen)) * num_blocks[..., None]).astype(np.int64)

    # With holes, page 0 belongs to nobody: it is where a clamped page -1 would land.
    owned = -(-seq_lens // page_size)
    pages = int(owned.sum()) + holes
    table = np.full((batch, owned.max() + holes), -1)
    table[np.arange(table.shape[1]) < owned[:, None]] = rng.permutation(owned.sum()) + holes
    latent = _uniform(rng, (pages * page_size, sizes["kv_heads"] * sizes["rank"]), dtype)
    rope = _uniform(rng, (pages * page_size, sizes["kv_heads"] * sizes["rope"]), dtype)
    if holes:
        kind = rng.randint(8, size=topk.shape)
        topk = np.where(kind == 0, -1, np.where(kind == 1, num_blocks[..., None], topk))
        table[rng.randint(6, size=table.shape) == 0] = -1
        blocks = slot_blocks(topk, num_blocks, front=sizes["front"], near=sizes["near"])
        _, rows = locate(
            blocks, table, seq_lens, pages=pages, page_size=page_size, block_len=sizes["block_len"]
        )
        unused = ~np.isin(np.arange(len(latent)), rows)
        latent[unused] = rope[unused] = np.nan

    indices = (topk, num_blocks, table, seq_lens, np.array([sizes[name] for name in PARAMETERS]))
    topk, num_blocks, table, seq_lens, parameters = (array.astype(np.int32) for array in indices)
    tensors = (topk, num_blocks, latent, rope, table, seq_lens)
    return {"input_param": parameters, **dict(zip(INPUTS, tensors, strict=True))}


def build(rng: np.random.RandomState, **params: Any) -> dict[str, Array]:
    """Draws the inputs and gathers the outputs.

    `lengths` repeats to fill the batch. With `num_blocks` 0, a query sees the blocks up to its own
    position. `holes` adds invalid blocks and missing pages, and puts NaN in every unread row.
    """
    files = draw_inputs(rng, **params)
    tensors, options = arguments(files)
    return files | dict(zip(OUTPUTS, select_kv(*tensors, **options), strict=False))


_FULL_SIZE = {
    "queries": 1, "kv_heads": 1, "rank": 512, "rope": 64, "front": 1, "near": 2, "slots": 16,
    "block_len": 64, "page_size": 128, "num_blocks": 0, "holes": False, "dtype": "float16",
}  # fmt: skip


def _full(name: str, seed: int, summary: str, **params: Any) -> Case:
    return Case(name, seed, build, _FULL_SIZE | params, summary)


def _small(name: str, seed: int, summary: str, lengths: list[int], **params: Any) -> Case:
    sizes = {"batch": len(lengths), "lengths": lengths, "slots": 6, "block_len": 16}
    return _full(name, seed, summary, **(sizes | {"page_size": 32} | params))


_FP16, _BF16 = "DynamicSlcTest.dynamic_p_slc_fp16", "DynamicSlcTest.dynamic_p_slc_bf16"

# Never change a released row: add one.
CASES = (
    _full(_FP16, 1, "full size", batch=32, lengths=[8192], num_blocks=128),
    _full(_BF16, 2, "full size", batch=16, lengths=[4096], num_blocks=32, dtype="bfloat16"),
    _small("ragged", 3, "uneven lengths, one of them 0", [320, 48, 0, 160]),
    _small("partial_block", 4, "sequences that end inside a block", [4, 161, 95], dtype="bfloat16"),
    _small("several_queries", 5, "queries on both sides of a block's edge", [130, 2], queries=4),
    _small("two_heads", 6, "two KV heads", [150, 77], kv_heads=2, queries=2, dtype="bfloat16"),
    _small("no_front", 7, "front 0, near 3", [200, 20], front=0, near=3),
    _small("two_front", 8, "front 2, near 1", [200, 20, 33], front=2, near=1),
    _small("empty_slots", 9, "invalid blocks, missing pages, NaN", [200, 9, 333, 70], holes=True),
    _small("straddling", 10, "blocks that cross pages", [250, 101], block_len=24, page_size=40),
    _small(
        "odd_sizes", 11, "nothing is a power of two", [61, 30, 45],
        rank=72, rope=5, block_len=7, page_size=5, kv_heads=3, queries=2, holes=True,
    ),
)  # fmt: skip
