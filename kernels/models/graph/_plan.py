"""How a model runs as it is now, and the check that it has not changed since."""

from typing import Any

import torch

from moekit.kernels.models._module import PackedExperts
from moekit.kernels.models.graph._describe import describe
from moekit.kernels.models.graph._steps import FusedStep, ModuleStep
from moekit.kernels.models.native import _calls, _probe
from moekit.kernels.models.native._parts import check_unedited
from moekit.kernels.models.native._snapshot import Hooks, Snapshot


def _top_level(model: Any) -> tuple[Any, ...]:
    """A snapshot of the model itself would keep it alive until the next garbage collection."""
    return type(model).forward, model.training, dict(vars(model.config)), *model._modules.values()


class _Version:
    """Keeps the memory that a graph reads, even if a parameter is given other data."""

    def __init__(self, *snapshots: Snapshot) -> None:
        self._kept = snapshots, [t.detach() for snapshot in snapshots for t in snapshot.tensors]


class Plan:
    """Made at loading, and again after each edit of the model."""

    def __init__(self, model: Any) -> None:
        modules = list(model.modules())[1:]
        self.device: torch.device = model.device
        self.hooks = Hooks(modules)
        self.has_cpu_experts = any(isinstance(m, PackedExperts) and m.cpu_layer for m in modules)
        # Why the model must run as transformers runs it, and why its step is not fused.
        self.obstacle = self.unfused = ""
        self._step: FusedStep | ModuleStep | None = None
        try:
            check_unedited(modules, takes_adapters=True)
        except ValueError as error:
            self.obstacle = str(error)
        if any(parameter.device != self.device for parameter in model.parameters()):
            self.obstacle = "its weights are on several devices"
        # Some rotary embeddings rewrite their buffers, which concerns only the graphs.
        rotary = getattr(model.base_model, "rotary_emb", None)
        self._snapshot = Snapshot(module for module in modules if module is not rotary)
        self._rotary = [] if rotary is None else [rotary]
        self._top_level = _top_level(model)
        # A configuration's attributes are slow to read.
        self.settings = {name: getattr(model.config, name, False) for name in _calls.OUTPUTS}
        self.settings["return_dict"] = getattr(model.config, "return_dict", True)
        # peft edits these in place, as when it scales or merges an adapter.
        adapters = (vars(m) for m in modules if type(m).__module__.startswith("peft."))
        values = (v for held in adapters for n, v in held.items() if not n.startswith("_"))
        self._adapters = [value for value in values if type(value) in (dict, list)]
        self._copies = [value.copy() for value in self._adapters]
        self._new_version()

    def _new_version(self) -> None:
        self._rotary_snapshot = Snapshot(self._rotary)
        self._version = _Version(self._snapshot, self._rotary_snapshot)

    def holds(self, model: Any) -> bool:
        is_same = self._top_level == _top_level(model) and self._adapters == self._copies
        return is_same and self._snapshot.holds()

    def needs_gradients(self) -> bool:
        return self._snapshot.needs_gradients()

    def version(self) -> _Version:
        """A graph is valid for as long as this gives the same object."""
        if not self._rotary_snapshot.holds():
            self._new_version()
        return self._version

    def step(self, model: Any) -> FusedStep | ModuleStep:
        """The first call runs the model's modules, so there must be no hooks."""
        if self._step is None:
            described, self.unfused = _probe.attempt(lambda: describe(model, self.device))
            if described is None:
                self._step = ModuleStep(model)
            else:
                self._step = FusedStep(model, described, self.has_cpu_experts)
        return self._step
