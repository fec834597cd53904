"""The Triton kernels' tile sizes. They come from a table, so a first call never searches."""

from typing import NamedTuple

import torch

from moekit.kernels.gpu_moe.triton.launch import major_capability


class Tiles(NamedTuple):
    BM: int
    BN: int
    BK: int
    num_warps: int
    num_stages: int


_HOPPER = {
    "up": Tiles(128, 128, 32, 8, 5),
    "project": Tiles(128, 256, 64, 8, 4),
    "activation_grad": Tiles(64, 64, 64, 4, 3),
    "weight_grad": Tiles(128, 128, 32, 4, 5),
}
# These fit in the 99 KB of shared memory that every GPU since Ampere has.
_OTHER = {
    "up": Tiles(128, 64, 32, 4, 4),
    "project": Tiles(128, 128, 32, 4, 4),
    "activation_grad": Tiles(64, 64, 64, 4, 3),
    "weight_grad": Tiles(128, 128, 32, 4, 3),
}
# With a few rows an expert, only the rate at which weights stream in matters.
_FEW_ROWS = Tiles(16, 64, 128, 4, 3)
_FLOAT32 = Tiles(64, 64, 16, 4, 3)
# The interpreter pays for each operation, however small.
_INTERPRETER = Tiles(64, 128, 64, 4, 1)


def choose(kernel: str, like: torch.Tensor, rows_per_expert: float) -> Tiles:
    if not like.is_cuda:
        return _INTERPRETER
    if like.dtype == torch.float32:
        return _FLOAT32
    if rows_per_expert <= _FEW_ROWS.BM and kernel != "weight_grad":
        return _FEW_ROWS
    return (_HOPPER if major_capability(like.device) == 9 else _OTHER)[kernel]
