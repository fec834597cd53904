"""Notices that modules have been hooked or edited, cheaply enough to look before every token."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from moekit.kernels._native import decoder as _native
from moekit.kernels.base.torch import modes
from moekit.kernels.models._linear import PackedLinear, WideningLinear
from moekit.kernels.models._read_only import WatchedParameter
from moekit.kernels.models.native import _transformers


class Snapshot:
    """The modules' classes, attributes, children and memory. Values in tensors are not watched."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = modules = list(modules)
        # Asking a tied head for its matrix packs it again if the embedding was edited.
        self._tied = [
            (m, m.matrix)
            for m in modules
            if type(m) in (PackedLinear, WideningLinear)
            and type(m._parameters.get("weight")) is WatchedParameter
        ]
        self._classes = list(map(type, modules))
        # A model's code can be patched in its classes and in the functions beside them.
        classes = dict.fromkeys(self._classes)
        files = {sys.modules[kind.__module__] for kind in classes if kind.__module__ in sys.modules}
        owners: list[Any] = [file for file in files if ".modeling_" in file.__name__]
        for module in modules:
            others = vars(module).get("config"), vars(module).get("cpu_layer")
            owners += [module, *(other for other in others if other is not None)]
        self._dicts = [vars(owner) for owner in {id(owner): owner for owner in owners}.values()]
        self._dicts += [
            held for m in modules for held in (m._modules, m._parameters, m._buffers) if held
        ]
        self._copies = list(map(dict, self._dicts))
        self._code = [(vars(kind), dict(vars(kind))) for kind in classes]
        self._watched = [*self._dicts, *classes, *modules]
        self._fingerprint = _native.fingerprint(self._watched)
        self.tensors = [
            t
            for m in modules
            for t in (*m._parameters.values(), *m._buffers.values())
            if t is not None and t.numel()
        ]
        self._addresses = list(map(Tensor.data_ptr, self.tensors))

    def holds(self) -> bool:
        try:
            if not all(module.matrix is matrix for module, matrix in self._tied):
                return False
            # A token's weights have flushed the caches, so the comparisons take a millisecond.
            fingerprint = _native.fingerprint(self._watched)
            if (fingerprint is None or fingerprint != self._fingerprint) and not (
                self._dicts == self._copies
                and all(code == copy for code, copy in self._code)
                and self._classes == list(map(type, self._modules))
            ):
                return False
            self._fingerprint = fingerprint
            return self._addresses == list(map(Tensor.data_ptr, self.tensors))
        except (RuntimeError, ValueError):  # Two different tensors were compared.
            return False

    def needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors)


class Hooks:
    """The forward hooks that calling these modules would run."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._tables = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
        self._tables += [t for m in modules for t in (m._forward_hooks, m._forward_pre_hooks)]

    def __bool__(self) -> bool:
        hooks = (hook for table in filter(None, self._tables) for hook in table.values())
        return not all(map(_transformers.is_output_recorder, hooks))


def torch_is_watching() -> bool:
    """Whether a compiler, a tracer, autocast or a mode expects to see the model's torch ops."""
    return modes.is_intercepted() or torch.is_autocast_enabled("cpu")
