"""The Triton back end. Only its modules import Triton, so that the CPU does not need it."""

from torch import Tensor


def declines(gate_up: Tensor, down: Tensor, ids: Tensor, keep: bool, is_named: bool) -> str | None:
    return None if down.is_cuda or is_named else "runs CPU tensors only in Triton's interpreter"
