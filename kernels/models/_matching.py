"""Matches a checkpoint's weights to a model, by transformers' own table of renamings."""

import collections
import dataclasses
import difflib
import operator
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from moekit.kernels.checkpoints import (
    CheckpointError,
    Geometry,
    Matrix,
    Rearranged,
    Weight,
    tensor_error,
    unstack,
)


class _Source(NamedTuple):
    """A weight under its checkpoint name, and the transformers converter that would take it."""

    name: str
    weight: Weight
    converter: Any
    pattern: str | None


def _expert_of(source: _Source) -> int:
    return int(source.name.rpartition("experts.")[2].partition(".")[0])


def _without_rivals(parameter: str, sources: Sequence[_Source]) -> list[_Source]:
    """Where a file holds a parameter twice, the tensor with the parameter's own name wins."""
    first = next((source for source in sources if source.name == parameter), sources[0])
    kept: dict[Any, _Source] = {}
    for source in (first, *sources):
        if source.converter is first.converter:
            numbers = tuple(map(int, re.findall(r"\.(\d+)(?=\.)", source.name)))
            kept.setdefault((source.pattern, numbers if source.converter else ()), source)
    return list(kept.values())


@dataclasses.dataclass
class Matching:
    """`origin` is the file to blame for a tensor that is in none."""

    skeleton: Any
    weights: Mapping[str, Weight]
    origin: Path

    def __post_init__(self) -> None:
        self._wanted = self.skeleton.state_dict()
        transforms = get_model_conversion_mapping(self.skeleton)
        renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
        by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}
        prefix = self.skeleton.base_model_prefix
        self._sources: dict[str, list[_Source]] = collections.defaultdict(list)
        # Published checkpoints carry these on purpose, as DeepSeek's does its prediction layer.
        spare = [r"rotary_emb\.inv_freq", *(self.skeleton._keys_to_ignore_on_load_unexpected or ())]
        self.unused: list[str] = []
        for name, weight in self.weights.items():
            target, pattern = rename_source_key(name, renamings, converters, prefix, self._wanted)
            if target not in self._wanted and name in self._wanted:
                target, pattern = name, None
            if target not in self._wanted:
                if not any(re.search(known, target) for known in spare):
                    self.unused.append(name)
                continue
            source = _Source(name, weight, by_pattern.get(pattern), pattern)
            first, *others = source.converter.target_patterns if pattern else [""]
            for parameter in (target, *(target.replace(first, other) for other in others)):
                self._sources[parameter].append(source)
        for parameter, sources in self._sources.items():
            self._sources[parameter] = kept = _without_rivals(parameter, sources)
            used = {source.name for source in kept}
            self.unused += [source.name for source in sources if source.name not in used]

    def dense(self, layers: Sequence[Geometry]) -> dict[str, Weight]:
        """All but the experts' matrices, by checkpoint name."""
        experts = {name for layer in layers for name in layer.parameters}
        tied = self.skeleton.all_tied_weights_keys
        optional = {name for name, twin in tied.items() if twin in self._sources}
        optional |= {twin for name, twin in tied.items() if name in self._sources}
        ignored = self.skeleton._keys_to_ignore_on_load_missing or ()
        dense = {}
        for name, tensor in self._wanted.items():
            if name in experts or (
                name not in self._sources
                and (name in optional or any(re.search(pattern, name) for pattern in ignored))
            ):
                continue
            for source in self._required(name):
                if source.converter is None:
                    source.weight.expect_shape(tuple(tensor.shape))
                if tensor.is_floating_point():
                    source.weight.expect_floats()
                dense[source.name] = source.weight
        return dense

    def sources(self) -> dict[str, str]:
        """The checkpoint's name for each parameter that it stores whole, or stores the twin of."""
        own = {
            name: found[0].name for name, found in self._sources.items() if not found[0].converter
        }
        tied = self.skeleton.all_tied_weights_keys.items()
        pairs = (*tied, *((twin, name) for name, twin in tied))
        return {name: own[twin] for name, twin in pairs if twin in own} | own

    def biases(self, layer: Geometry) -> list[Weight]:
        names = [f"{name}_bias" for name in layer.parameters if layer.has_bias]
        return [self._required(name)[0].weight for name in names]

    def experts(self, layer: Geometry) -> list[list[Matrix]]:
        hidden, intermediate = layer.hidden_size, layer.intermediate_size
        if len(layer.parameters) == 3:
            return self._concatenated(layer)
        rows = 2 * intermediate if layer.gating.gated else intermediate
        gate_up = self._projections(layer, layer.parameters[0], rows, hidden)
        down = self._projections(layer, layer.parameters[1], hidden, intermediate)
        return [list(matrices) for matrices in zip(*gate_up, *down, strict=True)]

    def _concatenated(self, layer: Geometry) -> list[list[Matrix]]:
        """DBRX's gate, up and transposed down, each of which holds all the experts' rows."""
        shape = layer.num_experts, layer.intermediate_size, layer.hidden_size
        stacks = []
        for name in layer.parameters:
            weight = self._required(name)[0].weight
            if weight.quantised:
                raise weight.values.error("is in a layout that moekit cannot stream")
            weight.expect_shape((shape[0] * shape[1], shape[2]))
            stacks.append(unstack(Weight(dataclasses.replace(weight.values, shape=shape)), *shape))
        experts = zip(*stacks, strict=True)
        return [[gate, up, Matrix(down.weight, transposed=True)] for gate, up, down in experts]

    def _required(self, name: str) -> list[_Source]:
        if name not in self._sources:
            raise self._missing(name)
        return self._sources[name]

    def _missing(self, name: str) -> CheckpointError:
        """Tensors of the same layer that have no place are probably this one, stored otherwise."""
        layer, problem = re.search(r"\.\d+\.|$", name)[0], "is missing"  # type: ignore[index]
        near = [other for other in self.unused if re.search(rf"^\D*{re.escape(layer)}", other)]
        if layer and near:
            twin = difflib.get_close_matches(name, near, 1, 0)[0]
            problem += (
                f", and the model has no place for {twin}: the checkpoint is in an older layout, "
                f"or another that transformers {transformers.__version__} does not convert"
            )
        return tensor_error(self.origin, name, problem)

    def _projections(
        self, layer: Geometry, parameter: str, rows: int, columns: int
    ) -> list[list[Matrix]]:
        """Every expert's matrix, for each of the projections that the parameter is stored as."""
        sources = self._required(parameter)
        weight, converter = sources[0].weight, sources[0].converter
        if converter is None:
            transposed = layer.transposed and not weight.always_out_in
            return [unstack(weight, layer.num_experts, rows, columns, transposed)]
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        if steps == [("Transpose", None)] and converter.operations[0].check_dims:
            transposed = weight.shape[1:] != (rows, columns)
            return [unstack(weight, layer.num_experts, rows, columns, transposed)]
        if steps[0][0] == "Inkling2LoopDequantizeExperts" and len(sources) == 1:
            steps = steps[1:]  # Without scales beside it, the weight passes through.
        if steps in ([], [("Interleave", 1)]) and len(sources) == 1 and not layer.transposed:
            fused = unstack(weight, layer.num_experts, rows, columns)
            if not steps:
                return [fused]
            halves = (operator.itemgetter(slice(first, None, 2)) for first in (0, 1))
            return [[Matrix(Rearranged.of(half, m.weight)) for m in fused] for half in halves]
        merge, join = ("MergeModulelist", 0), ("Concatenate", 1)
        targets = converter.target_patterns
        known = steps in ([merge], [merge, join], [join]) and len(targets) == 1
        count, first = layer.num_experts, 0
        if steps[0][0] == "ErnieFuseAndSplitTextVisionExperts":
            # One numbering runs through the text's experts and then the images'.
            known, steps = True, [merge]
            first = count * [parameter.endswith(target) for target in targets].index(True)
        if not known or layer.transposed or layer.gating.interleaved:
            raise weight.values.error("is in a layout that moekit cannot stream")
        rows //= len(converter.source_patterns)
        projections = []
        for pattern in converter.source_patterns:
            found = [source for source in sources if source.pattern == pattern]
            if len(targets) > 1:
                found = [s for s in found if (_expert_of(s) >= count) == (first > 0)]
            if not found:
                raise self._missing(f"{pattern} of {layer.name}")
            if merge in steps:
                projections.append(self._per_expert(found, first, count, rows, columns))
            else:
                projections.append(unstack(found[0].weight, layer.num_experts, rows, columns))
        return projections

    def _per_expert(
        self, sources: Sequence[_Source], first: int, count: int, rows: int, columns: int
    ) -> list[Matrix]:
        matrices = {}
        for source in sources:
            numbered = re.fullmatch(r"(.*experts\.)(\d+)(\..*)", source.name)
            if numbered is None or int(numbered[2]) >= first + count:
                raise source.weight.values.error(f"is not one of config.json's {count} experts")
            source.weight.expect_shape((rows, columns))
            source.weight.expect_floats()
            matrices[int(numbered[2]) - first] = Matrix(source.weight)
        assert numbered is not None
        if missing := set(range(count)) - set(matrices):
            name = f"{numbered[1]}{first + min(missing)}{numbered[3]}"
            raise self._missing(name)
        return [matrices[expert] for expert in range(count)]
