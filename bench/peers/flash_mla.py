"""FlashMLA's dense decode, from the copy in vLLM, over a table of the selected blocks.

Its times leave out finding the blocks' pages, joining the two caches, and planning its splits.
"""

import dataclasses
import functools
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moekit.bench.peers import vllm_files

_PAGE_SIZE = 64


@functools.cache
def _load(package: Path | None) -> Any:
    vllm_files.load_library(package, "_flashmla_C.abi3.so")
    return vllm_files.definitions(
        package,
        "third_party/flashmla/flash_mla_interface.py",
        ["FlashMLASchedMeta", "flash_mla_with_kvcache"],
        flash_mla_cuda=torch.ops._flashmla_C,
        dataclasses=dataclasses,
        Optional=typing.Optional,
        Tuple=tuple,
    )


def bind(package: Path | None, q: Tensor, keys: Tensor, rank: int) -> Callable[[], Tensor]:
    """`q` is [B, 1, heads, width], and `keys` holds each sequence's selected rows in turn."""
    batch = len(q)
    cache = keys.view(-1, _PAGE_SIZE, 1, keys.shape[1])
    table = torch.arange(len(cache), dtype=torch.int32, device=q.device).view(batch, -1)
    lengths = table.new_full((batch,), len(keys) // batch)
    # The first call plans the splits, and later ones reuse its plan.
    plan = functools.cache(lambda: _load(package).FlashMLASchedMeta())
    return lambda: _load(package).flash_mla_with_kvcache(q, cache, table, lengths, rank, plan())[0]
