"""The tensors that keep a packed layer's `weight` and its packed bytes from disagreeing."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def _refuse_write(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a packed dense layer's weight cannot be changed in place, as merging an adapter does: "
        "leave the adapter unmerged, or load the model without dense_format"
    )


class ReadOnlyWeight(torch.Tensor):
    """Has a shape and a type, expands its values only for an op, and refuses every write."""

    _read: Callable[[], torch.Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, read: Callable[[], torch.Tensor], shape: Sequence[int], like: torch.Tensor
    ) -> Self:
        weight: Self = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=like.dtype, device=like.device
        )
        weight._read = read
        return weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, schema = kwargs or {}, op._schema.arguments
        given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        written = [given.get(argument.name) for argument in schema if argument.is_write]
        if any(isinstance(tensor, cls) for tensor in tree_leaves(written)):
            _refuse_write()
        args, kwargs = tree_map_only(cls, lambda weight: weight._read(), (args, kwargs))
        result = op(*args, **kwargs)
        if not op.is_view:
            return result
        # A write to a view would be lost as well.
        return tree_map_only(
            torch.Tensor, lambda view: cls(view.contiguous, view.shape, view), result
        )

    data = property(lambda self: self, _refuse_write)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ReadOnlyWeight({self._read()})"


class WatchedParameter(torch.nn.Parameter):
    """Counts edits through `.data` in its version, which an ordinary parameter does not."""

    def _replace(self, values: torch.Tensor) -> None:
        # Casting a model comes this way too, and is no edit.
        if not values.is_meta and not torch.equal(self.detach().to(values), values):
            torch.autograd.graph.increment_version(self)
        torch.Tensor.data.__set__(self, values)  # type: ignore[attr-defined]

    data = property(torch.Tensor.detach, _replace)
