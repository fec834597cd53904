"""Loads a model as for a GPU. On the CPU, a recording of torch's ops stands in for a CUDA graph."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from moekit.kernels.models import _load, graph
from moekit.kernels.models.graph import _cache, _capture, _forward, _plan
from tests.decoder import families

_CAPTURE = _capture.capture


class _Recording(TorchDispatchMode):
    """Like a graph, it repeats ops on the same memory and with the same Python numbers."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            call = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.ops.append((op, *call))
        return result

    def replay(self):
        for op, args, kwargs, result in self.ops:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def _record(step, device):
    step(_capture.SyncGuard(device, is_capturing=False))
    with _Recording() as recording:
        result = step(_capture.SyncGuard(device, is_capturing=True))
    return recording.replay, result


class Counts:
    captures = replays = 0


def simulate(patch, device):
    """Returns the counts of captures and replays. Contexts are small, so that they often grow."""
    counts = Counts()

    def capture(step, place, pool=None):
        replay, result = _record(step, place) if device == "cpu" else _CAPTURE(step, place, pool)
        counts.captures += 1

        def counted():
            counts.replays += 1
            replay()

        return counted, result

    patch.setattr(_capture, "capture", capture)
    patch.setattr(_forward, "_DEVICE_TYPE", device)
    patch.setattr(_cache, "_MIN_GROWTH", 16)
    return counts


def as_for_a_gpu(patch, is_fused=True):
    def undescribed(*_):
        raise ValueError("the test says so")

    patch.setattr(_load.native, "install", lambda model, pool: graph.install(model))
    patch.setattr(_load, "narrow_linears", lambda *_: None)
    if not is_fused:
        patch.setattr(_plan, "describe", undescribed)


def load(name, device, is_fused=True, dtype="float32"):
    """The experts are on the CPU and exact, so a float32 model matches the eager one closely."""
    with pytest.MonkeyPatch.context() as patch:
        as_for_a_gpu(patch, is_fused)
        patch.setattr(_forward, "_DEVICE_TYPE", device)
        return families.load(name, threads=1, device=device, dtype=dtype)


_loaded = functools.cache(load)


def shared(name, device, is_fused=True):
    """Without the graphs of earlier tests."""
    model = _loaded(name, device, is_fused)
    model.forward._contexts = _cache.Contexts()
    return model
