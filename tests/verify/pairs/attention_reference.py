"""Attention over selected KV blocks, as dense attention under a mask. One query a sequence."""

import torch

batch = 3
heads = 16
rank = 512
rope = 64
page_size = 128
block_len = 64
pages = 4
chosen = 2


class Model(torch.nn.Module):
    def __init__(self, geometry):
        super().__init__()
        self.geometry = geometry

    def forward(self, q, topk, num_blocks, kv_cache, rope_cache, block_table, seq_lens):
        position = torch.arange(pages * page_size, device=q.device)
        rows = block_table[:, position // page_size] * page_size + position % page_size
        block = position // block_len
        selected = (
            (block < self.geometry["front"])
            | (block >= num_blocks - self.geometry["near"])
            | (block == topk.mT).any(dim=1)
        )
        visible = selected & (position < seq_lens[:, None])
        keys = torch.cat([kv_cache[rows], rope_cache[rows]], dim=-1).float()
        scores = q[:, 0].float() @ keys.mT * (rank + rope) ** -0.5
        shares = scores.masked_fill(~visible[:, None], -torch.inf).softmax(-1)
        return (shares @ keys[..., :rank])[:, None].to(q.dtype)


def get_inputs():
    seq_lens = torch.randint(1, pages * page_size + 1, (batch,), dtype=torch.int32)
    num_blocks = (seq_lens[:, None] + block_len - 1) // block_len
    return [
        torch.randn(batch, 1, heads, rank + rope),
        (torch.rand(batch, 1, chosen) * num_blocks[..., None]).int(),
        num_blocks,
        torch.randn(batch * pages * page_size, rank),
        torch.randn(batch * pages * page_size, rope),
        torch.randperm(batch * pages, dtype=torch.int32).view(batch, pages),
        seq_lens,
    ]


def get_init_inputs():
    return [{"page_size": page_size, "block_len": block_len, "front": 1, "near": 2}]
