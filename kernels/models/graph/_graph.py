"""Replays a token's step from the graph that suits the call, and captures that graph if need be."""

import copy
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit.kernels.models.graph import _capture
from moekit.kernels.models.graph._cache import Context
from moekit.kernels.models.graph._steps import (
    FusedStep,
    ModuleStep,
    Output,
    state_of,
    steady_layers,
)
from moekit.kernels.models.native import _transformers


class _Graph:
    """A captured step, with its own copy of every tensor that goes in."""

    def __init__(
        self,
        model: Any,
        step: FusedStep | ModuleStep,
        inputs: dict[str, Any],
        cache: Any,
        context: Context,
    ) -> None:
        with torch.inference_mode(False), torch.no_grad():
            own = {n: v.clone() if isinstance(v, Tensor) else v for n, v in inputs.items()}
            layers = [
                layer if index in context.buffers else copy.deepcopy(layer)
                for index, layer in enumerate(cache.layers)
            ]
            twin = _transformers.with_layers(cache, layers)
            self.inputs = {name: v for name, v in own.items() if isinstance(v, Tensor)}
            self._old_states, _ = state_of(steady_layers(twin, context), context.device)
            self._replay, (self._output, self._new_states) = _capture.capture(
                lambda guard: step.token(model, own | {"cache": twin}, context, guard),
                context.device,
            )

    def start(self, states: list[Tensor]) -> None:
        """This writes keys past the cache's end, and nothing else that a caller can see."""
        if states:
            torch._foreach_copy_(self._old_states, states)
        self._replay()

    def finish(self, states: list[Tensor], device: torch.device) -> Output:
        _capture.join(device)
        if states:
            torch._foreach_copy_(states, self._new_states)
        kind, fields = self._output
        return kind, {n: v.clone() if isinstance(v, Tensor) else v for n, v in fields.items()}


class Token(NamedTuple):
    """A step that has run. `weights` keeps what its graph reads, whatever happens to the model."""

    graph: _Graph
    context: Context
    position: int
    states: list[Tensor]
    weights: object
    is_padded: bool
    ran_ahead: bool

    def start_next(self, ids: Tensor) -> bool:
        """Starts the step that would follow, if it can. The last of `ids` are its tokens."""
        inputs, context, position = self.graph.inputs, self.context, self.position + 1
        if not {"input_ids"} <= inputs.keys() <= {"input_ids", "position_ids"}:
            return False
        if len(ids) != context.batch or position >= context.capacity:
            return False
        inputs["input_ids"].copy_(ids[:, -1:])
        if "position_ids" in inputs:
            inputs["position_ids"] += 1
        context.length.fill_(position)
        context.mask[:, position].fill_(True)
        self.graph.start(self.states)
        context.started = self.graph, position, self.is_padded
        return True


def _are_equal(pairs: list[tuple[Tensor, Tensor]], device: torch.device) -> bool:
    """In one comparison, since each waits for the device."""
    if any(theirs.device != device for _, theirs in pairs):
        return False
    if any(own.shape[:-1] != pairs[0][0].shape[:-1] for own, _ in pairs):
        pairs = [(own.flatten(), theirs.flatten()) for own, theirs in pairs]
    own, theirs = (torch.cat(side, dim=-1) for side in zip(*pairs, strict=True))
    return own.equal(theirs)


def run_token(
    model: Any,
    step: FusedStep | ModuleStep,
    version: object,
    named: dict[str, Any],
    context: Context,
    position: int,
) -> tuple[Output, Token]:
    """Writes the token's keys at `position`. Graphs of another `version` of the model go."""
    inputs, device = dict(named), context.device
    cache, mask = inputs.pop("cache"), inputs.pop("attention_mask", None)
    states, summary = state_of(steady_layers(cache, context), device)
    forms = ((n, v.shape, v.dtype) if isinstance(v, Tensor) else (n, v) for n, v in inputs.items())
    # The key is only a reference, so that a cache which outlives the model does not keep it.
    key = weakref.ref(version), summary, *forms, *map(type, cache.layers)
    graph, started, context.started = context.graphs.get(key), context.started, None

    ran_ahead = graph is not None and started == (graph, position, mask is not None)
    if graph and ran_ahead:
        pairs = [(own, inputs[name]) for name, own in graph.inputs.items()]
        pairs += [] if mask is None else [(context.mask[:, : position + 1], mask)]
        ran_ahead = _are_equal(pairs, device)
    if graph is None or not ran_ahead:
        _capture.join(device)
        context.length.fill_(position)
        context.mask[:, : position + 1] = True if mask is None else mask
        if graph is None:
            context.graphs = {old: g for old, g in context.graphs.items() if old[0]() is version}
            graph = context.graphs[key] = _Graph(model, step, inputs, cache, context)
        for name, own in graph.inputs.items():
            own.copy_(inputs[name])
        graph.start(states)
    token = Token(graph, context, position, states, version, mask is not None, ran_ahead)
    return graph.finish(states, device), token
