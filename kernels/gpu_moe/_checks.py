"""Argument checks that the ops share."""

import torch
from torch import Tensor

from moekit.kernels.base.torch.checks import INTEGERS, check_device, check_shape, check_tensor

# Rows are numbered in int32, and the Hopper kernels' ragged tensor maps need one bit of it.
_MAX_SLOTS = 2**30


def check_ids(expert_ids: Tensor) -> None:
    check_tensor("expert_ids", expert_ids, INTEGERS)
    if expert_ids.ndim == 0 or expert_ids.shape[-1] == 0:
        raise ValueError(f"expert_ids must be [...,K] with K > 0, got {list(expert_ids.shape)}")
    if expert_ids.numel() >= _MAX_SLOTS:
        raise ValueError(f"expert_ids must hold fewer than 2**30 ids, got {expert_ids.numel()}")


def check_like(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if tensor.shape != shape or tensor.device != device:  # Tested here first, to save two calls.
        check_shape(name, tensor, shape)
        check_device(name, tensor, device)


def check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or isinstance(size, bool) or size < 1:
            raise ValueError(f"{name} must be a positive integer, got {size!r}")
