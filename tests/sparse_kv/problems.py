"""Inputs for the kernels' tests, and the checks against the references."""

import dataclasses

import numpy as np
import torch

from moekit.golden import sparse_kv as golden
from moekit.golden.compare import EXACT, assert_close
from moekit.golden.loader import load, to_torch

SMALL_CASES = [case.name for case in golden.CASES if not case.name.startswith("DynamicSlcTest")]
FULL_CASES = [case.name for case in golden.CASES if case.name not in SMALL_CASES]
FIELDS = ("topk", "num_blocks", "kv_cache", "rope_cache", "block_table", "seq_lens")
EXTREMES = [-(2**31), -(2**31) + 1, -2, -1, 0, 2**16, 2**25, 2**30, 2**31 - 2, 2**31 - 1]


@dataclasses.dataclass
class Problem:
    topk: torch.Tensor
    num_blocks: torch.Tensor
    kv_cache: torch.Tensor
    rope_cache: torch.Tensor
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    options: dict

    @property
    def tensors(self):
        return [getattr(self, name) for name in FIELDS]

    def query(self, heads, size=3.0, seed=0):
        """The default size gives scores a deviation near 2, so that every row matters."""
        width = (self.kv_cache.shape[1] + self.rope_cache.shape[1]) // self.options["num_kv_heads"]
        generator = torch.Generator().manual_seed(seed)
        values = torch.randn(*self.num_blocks.shape, heads, width, generator=generator) * size
        return values.to(self.kv_cache)

    def check_gather(self, results):
        expected = golden.select_kv(*self.tensors, **self.options)
        assert len(results) >= 3
        for name, result, reference in zip(expected._fields, results, expected, strict=False):
            assert_close(result, reference, EXACT, name=name)

    def check_attention(self, out, q, **options):
        reference = golden.selected_attention(q, *self.tensors, **self.options, **options)
        tolerance = golden.attention_tolerance(q.dtype, rank=out.shape[-1])
        assert_close(out, reference, tolerance, dtype=q.dtype)

    def corrupt(self, seed):
        """Overwrites a quarter of all indices with the worst values that int32 has."""
        rng = np.random.RandomState(seed)
        for tensor in (self.topk, self.num_blocks, self.block_table, self.seq_lens):
            pages = len(self.kv_cache) // self.options["page_size"]
            values = torch.tensor(rng.choice([*EXTREMES, pages, pages - 1], tensor.shape))
            hit = torch.tensor(rng.uniform(size=tensor.shape) < 0.25)
            tensor.copy_(torch.where(hit, values, tensor.cpu()))

    def embed_in_nan(self):
        """Makes both caches views of one buffer, with NaN all round them."""
        rows, rank = self.kv_cache.shape
        margin, end = 2 * self.options["page_size"], rank + self.rope_cache.shape[1]
        buffer = self.kv_cache.new_full((rows + 2 * margin, end + 8), torch.nan)[margin:-margin]
        self.kv_cache = buffer[:, :rank].copy_(self.kv_cache)
        self.rope_cache = buffer[:, rank:end].copy_(self.rope_cache)


def _on_device(files, device):
    tensors, options = golden.arguments(files)
    return Problem(*(to_torch(tensor).to(device) for tensor in tensors), options)


def from_golden(name, device="cpu"):
    files = load("sparse_kv", name)
    return _on_device(files, device), files


def draw(device="cpu", seed=0, **params):
    lengths = params.setdefault("lengths", [150, 37])
    defaults = {
        "batch": len(lengths), "queries": 1, "kv_heads": 1, "rank": 64, "rope": 16, "front": 1,
        "near": 2, "slots": 6, "block_len": 16, "page_size": 32, "num_blocks": 0, "holes": False,
        "dtype": "float16",
    }  # fmt: skip
    files = golden.draw_inputs(np.random.RandomState(seed), **(defaults | params))
    return _on_device(files, device)
