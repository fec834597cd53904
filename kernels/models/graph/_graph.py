"""Replays a token's step from the graph that suits the call, and captures that graph if need be."""

import copy
from typing import Any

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
            self._inputs = {name: v for name, v in own.items() if isinstance(v, Tensor)}
            self._old_states, _ = state_of(steady_layers(twin, context), context.device)
            self._replay, (self._output, self._new_states) = _capture.capture(
                lambda guard: step.token(model, own | {"cache": twin}, context, guard),
                context.device,
            )

    def replay(self, inputs: dict[str, Any], states: list[Tensor]) -> Output:
        for name, tensor in self._inputs.items():
            tensor.copy_(inputs[name])
        if states:
            torch._foreach_copy_(self._old_states, states)
        self._replay()
        if states:
            torch._foreach_copy_(states, self._new_states)
        kind, fields = self._output
        return kind, {n: v.clone() if isinstance(v, Tensor) else v for n, v in fields.items()}


def run_token(
    model: Any,
    step: FusedStep | ModuleStep,
    version: object,
    named: dict[str, Any],
    context: Context,
    length: int,
) -> Output:
    """Writes the token's keys at `length`. Graphs of another `version` of the model are dropped."""
    inputs = dict(named)
    cache, mask = inputs.pop("cache"), inputs.pop("attention_mask", None)
    context.length.fill_(length)
    context.mask[:, : length + 1] = True if mask is None else mask
    states, summary = state_of(steady_layers(cache, context), context.device)
    forms = ((n, v.shape, v.dtype) if isinstance(v, Tensor) else (n, v) for n, v in inputs.items())
    key = version, summary, *forms, *map(type, cache.layers)
    if (graph := context.graphs.get(key)) is None:
        context.graphs = {old: kept for old, kept in context.graphs.items() if old[0] is version}
        graph = context.graphs[key] = _Graph(model, step, inputs, cache, context)
    return graph.replay(inputs, states)
