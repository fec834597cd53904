"""The inputs that are timed: a golden case's own, or the same layout at another size."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moekit._cli import UsageError
from moekit._machine import require_memory
from moekit.golden import sparse_kv as golden
from moekit.golden.loader import to_torch
from moekit.kernels import choose_blocks

NAMED = {
    case.name.rpartition("_")[2]: case
    for case in golden.CASES
    if case.name.startswith("DynamicSlcTest.")
}
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
RANK, ROPE = 512, 64
PAGE_SIZE, BLOCK_LEN, FRONT, NEAR = 128, 64, 1, 2
LAYOUT: dict[str, Any] = {
    "page_size": PAGE_SIZE,
    "block_len": BLOCK_LEN,
    "front": FRONT,
    "near": NEAR,
}
_KEY_BYTES = 2 * (RANK + ROPE)


@dataclasses.dataclass(frozen=True)
class Size:
    name: str
    dtype: str
    batch: int
    length: int
    slots: int

    @staticmethod
    def named(name: str) -> "Size":
        params = NAMED[name].params
        return Size(name, name, params["batch"], params["lengths"][0], params["slots"])

    @property
    def rows(self) -> int:
        return self.batch * self.slots * BLOCK_LEN

    def case(self, op: str, **more: int) -> dict[str, Any]:
        sizes = {"tokens": self.batch, "length": self.length, "slots": self.slots}
        return {"op": op, "inputs": self.name, "quant_mode": self.dtype, **sizes, **more}

    def check(self, device: torch.device, heads: int) -> None:
        """`heads` is the most that an attention will have, or 0 without one."""
        if self.length % PAGE_SIZE or self.length < self.slots * BLOCK_LEN:
            raise UsageError(
                f"--length must be a multiple of {PAGE_SIZE} that holds {self.slots} blocks of "
                f"{BLOCK_LEN}, got {self.length}"
            )
        # The queries, the results and torch's scores; then the reference's rows and float64 copies.
        attention = heads * (6 * self.batch * _KEY_BYTES + 8 * self.rows)
        needed = (self.batch * self.length + 3 * self.rows) * _KEY_BYTES + attention
        reference = (3 * self.rows + 16 * self.batch * heads) * _KEY_BYTES
        purpose = f"batch {self.batch} at length {self.length}" + f" with {heads} heads" * (
            heads > 0
        )
        require_memory(needed + reference * (device.type == "cpu"), purpose, device)
        require_memory(reference, f"the reference of {purpose}")


@dataclasses.dataclass(frozen=True)
class Workload:
    size: Size
    topk: Tensor
    num_blocks: Tensor
    kv_cache: Tensor
    rope_cache: Tensor
    block_table: Tensor
    seq_lens: Tensor

    @staticmethod
    def make(size: Size, device: torch.device) -> "Workload":
        if size.name in NAMED:
            case = NAMED[size.name]
            files = golden.draw_inputs(np.random.RandomState(case.seed), **case.params)
            return Workload(size, *(to_torch(x).to(device) for x in golden.arguments(files)[0]))
        torch.manual_seed(0)
        tokens = size.batch * size.length
        latent, rope = (
            torch.empty(tokens, width, dtype=DTYPES[size.dtype], device=device).uniform_(-1, 1)
            for width in (RANK, ROPE)
        )
        table = torch.randperm(tokens // PAGE_SIZE, device=device).int().view(size.batch, -1)
        seq_lens = table.new_full((size.batch,), size.length)
        num_blocks = seq_lens[:, None] // BLOCK_LEN
        topk = _distinct_blocks(size, num_blocks)
        return Workload(size, topk, num_blocks, latent, rope, table, seq_lens)

    def without_repeats(self) -> "Workload":
        """A repeated block is work that the fused kernel would skip and a peer must mask."""
        torch.manual_seed(0)
        return dataclasses.replace(self, topk=_distinct_blocks(self.size, self.num_blocks))

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        caches = (self.kv_cache, self.rope_cache)
        return self.topk, self.num_blocks, *caches, self.block_table, self.seq_lens

    @functools.cached_property
    def _blocks(self) -> Tensor:
        blocks = golden.reference.slot_blocks(self.topk, self.num_blocks, front=FRONT, near=NEAR)
        return torch.from_numpy(blocks[:, 0]).to(self.topk.device)

    @property
    def read_bytes(self) -> int:
        """A block that is named twice counts once: the second read may come from the cache."""
        return sum(len(set(blocks)) for blocks in self._blocks.tolist()) * BLOCK_LEN * _KEY_BYTES

    @functools.cached_property
    def for_reference(self) -> list[Tensor]:
        """The same problem on the CPU, with only the pages that it reads."""
        entries = self._blocks * BLOCK_LEN // PAGE_SIZE
        pages, renumbered = self.block_table.gather(1, entries).unique(return_inverse=True)
        table = torch.full_like(self.block_table, -1).scatter_(1, entries, renumbered.int())
        latent, rope = (
            cache.unflatten(0, (-1, PAGE_SIZE)).index_select(0, pages).flatten(0, 1)
            for cache in (self.kv_cache, self.rope_cache)
        )
        return [x.cpu() for x in (self.topk, self.num_blocks, latent, rope, table, self.seq_lens)]

    def buffers(self) -> tuple[Tensor, Tensor, Tensor]:
        k, v = (self.kv_cache.new_empty((self.size.rows, width)) for width in (RANK + ROPE, RANK))
        return k, v, torch.empty_like(self.num_blocks)


def _distinct_blocks(size: Size, num_blocks: Tensor) -> Tensor:
    scores = torch.rand(size.batch, 1, size.length // BLOCK_LEN, device=num_blocks.device)
    return choose_blocks(scores, num_blocks, size.slots - FRONT - NEAR, front=FRONT, near=NEAR)
