"""Finds what a model keeps from one call to the next, and puts it back."""

from collections.abc import Collection
from typing import Any

import torch
from torch.utils import _pytree as pytree

from moekit.tools.verify.shared import tensors

_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
_SCALARS = (type(None), int, float, complex, str)


def _stores(module: torch.nn.Module) -> list[dict[str, Any]]:
    return [vars(module), module._buffers, module._parameters]


def attributes(model: torch.nn.Module) -> dict[str, Any]:
    """The parameters, buffers and plain attributes of all submodules, by their dotted names."""
    return {
        f"{prefix}.{key}".lstrip("."): value
        for prefix, module in model.named_modules()
        for store in _stores(module)
        for key, value in store.items()
        if key not in _MODULE_INTERNALS
    }


def _same(old: Any, new: Any) -> bool:
    """Other objects than tensors and scalars cannot be looked into, and count as unchanged."""
    if tensors.is_dense(old) and tensors.is_dense(new):
        return tensors.identical(old, new.detach())
    if isinstance(old, _SCALARS) and isinstance(new, _SCALARS):
        return repr(old) == repr(new)
    return not any(tensors.is_dense(v) or isinstance(v, _SCALARS) for v in (old, new))


class _Saved:
    """One attribute, which may nest tensors in tuples, lists and dicts."""

    def __init__(self, value: Any) -> None:
        self._leaves, self._nesting = pytree.tree_flatten(value)
        self._values = [
            v.detach().to("cpu", copy=True) if tensors.is_dense(v) else v for v in self._leaves
        ]

    def equals(self, value: Any) -> bool:
        leaves, nesting = pytree.tree_flatten(value)
        return nesting == self._nesting and all(map(_same, self._values, leaves))

    def restored(self) -> Any:
        """In the original tensors, since a CUDA graph may have recorded their addresses."""

        def restore(leaf: Any, value: Any) -> Any:
            if not tensors.is_dense(leaf):
                return leaf
            tensors.overwrite(leaf, value)
            # An update in place under autograd has tied the tensor to the last call's graph.
            return leaf if leaf.is_leaf else leaf.detach()

        self._leaves = list(map(restore, self._leaves, self._values))
        return pytree.tree_unflatten(self._leaves, self._nesting)


class Snapshot:
    """Some attributes of a model, or all of them, as they are now. The copies are on the host."""

    def __init__(self, model: torch.nn.Module, names: Collection[str] | None = None) -> None:
        self._model, self._names = model, names
        self.saved = {name: _Saved(value) for name, value in self._current().items()}

    def _current(self) -> dict[str, Any]:
        found = attributes(self._model)
        return found if self._names is None else {k: found[k] for k in self._names if k in found}

    def changed(self) -> list[str]:
        """The attributes that have been changed, added or deleted since."""
        now, saved = self._current(), self.saved
        return [
            name
            for name in saved | now
            if not (name in saved and name in now and saved[name].equals(now[name]))
        ]

    def restore(self, names: Collection[str]) -> None:
        modules = dict(self._model.named_modules()) if names else {}
        for name in names:
            prefix, _, key = name.rpartition(".")
            if (module := modules.get(prefix)) is None:
                continue
            store = next((store for store in _stores(module) if key in store), vars(module))
            if name in self.saved:
                store[key] = self.saved[name].restored()
            else:
                store.pop(key, None)


def move_to(model: torch.nn.Module, names: Collection[str], device: torch.device) -> None:
    """Moves plain tensor attributes, which `model.to` leaves where they are."""
    for prefix, module in model.named_modules():
        for key, value in vars(module).items():
            if f"{prefix}.{key}".lstrip(".") in names:
                vars(module)[key] = pytree.tree_map_only(
                    torch.Tensor, lambda v: v.to(device), value
                )
