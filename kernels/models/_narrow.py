"""A float32 model's weights that are held in bf16, for as long as that loses nothing."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch

_COMPARED_VALUES = 1 << 22


def narrowed(weight: torch.Tensor) -> torch.Tensor | None:
    """A float32 matrix on the CPU as bf16, or None if it is anything else or would be rounded."""
    if weight.dtype is not torch.float32 or not weight.is_cpu:
        return None
    narrow = weight.bfloat16().contiguous()
    step = max(_COMPARED_VALUES // weight.shape[1], 1)
    pieces = zip(narrow.split(step), weight.split(step), strict=True)
    return narrow if all(torch.equal(ours.float(), theirs) for ours, theirs in pieces) else None


class NarrowParameter(torch.nn.Parameter):
    """Becomes an ordinary float32 parameter before it is edited or trained.

    Only the methods that write are replaced: `__torch_function__` would slow every use down.
    """

    def widen(self) -> Self:
        self.__class__ = torch.nn.Parameter  # type: ignore[assignment]
        self.data = self.detach().float()
        return self

    def _cast(self, values: torch.Tensor) -> None:
        """Casting a model comes this way, and so does the assignment of new values."""
        if values.dtype is not torch.bfloat16:
            self.__class__ = torch.nn.Parameter  # type: ignore[assignment]
        torch.Tensor.data.__set__(self, values)  # type: ignore[attr-defined]

    data = property(lambda self: self.widen().data, _cast)

    def copy_(self, other: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        """`load_state_dict` comes this way, and values that fit need not slow the model down."""
        if other.dtype is not self.dtype and (other.dim() != 2 or narrowed(other) is None):
            self.widen()
        return torch.Tensor.copy_(self, other, non_blocking)

    def requires_grad_(self, requires_grad: bool = True) -> torch.Tensor:
        return torch.Tensor.requires_grad_(self.widen() if requires_grad else self, requires_grad)


@contextlib.contextmanager
def widened(parameters: Iterable[Any]) -> Iterator[None]:
    """The narrow ones are float32 for a while, for code that makes new tensors of their type."""
    weights = [weight.widen() for weight in parameters if isinstance(weight, NarrowParameter)]
    try:
        yield
    finally:
        for weight in weights:
            if not weight.requires_grad and (narrow := narrowed(weight.detach())) is not None:
                weight.data, weight.__class__ = narrow, NarrowParameter


def _widening_first(name: str) -> Callable[..., Any]:
    return lambda self, *arguments, **options: getattr(self.widen(), name)(*arguments, **options)


_WRITING = {name for name in dir(torch.Tensor) if name.endswith("_") and not name.startswith("_")}
_WRITING |= {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}
for _name in _WRITING - vars(NarrowParameter).keys() - {"detach_", "share_memory_"}:
    setattr(NarrowParameter, _name, _widening_first(_name))
