"""Merges a peft LoRA into a checkpoint's weights as they are read. It does not need peft."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moekit.kernels.checkpoints import (
    CheckpointError,
    Files,
    Layer,
    Matrix,
    StreamedLayer,
    Weight,
    read_header,
    read_json,
)

_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"
# Settings that are applied here, or that matter only to training or to which tensors exist.
_UNDERSTOOD = frozenset(
    {"peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path"}
    | {"revision", "inference_mode", "r", "lora_alpha", "use_rslora", "rank_pattern"}
    | {"alpha_pattern", "lora_dropout", "bias", "modules_to_save", "init_lora_weights"}
    | {"target_modules", "target_parameters", "exclude_modules", "layers_to_transform"}
    | {"layers_pattern", "megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"}
)
# The others, such as PiSSA, also change the base model's weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
_ROLES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1, "down_proj": 2, "w2": 2}


class _Update(NamedTuple):
    """`scale * B @ A`, for one of the experts whose matrices the two factors hold."""

    a: Weight
    b: Weight
    scale: float
    experts: int = 1
    expert: int = 0
    transposed: bool = False
    rows: slice = slice(None)  # Of the product, where a checkpoint splits what the adapter fuses.
    target: slice = slice(None)  # Of the weight, where it is the other way round.


@dataclasses.dataclass(frozen=True)
class _Merged(Weight):
    """A matrix as [out, in], plus its updates. `values` only names it in errors."""

    base: Matrix
    updates: tuple[_Update, ...]
    read_factor: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.weight.shape[:: -1 if self.base.transposed else 1]

    @property
    def encoding(self) -> str:
        return f"{self.base.weight.encoding} with an adapter"

    @property
    def nbytes(self) -> int:
        return self.base.weight.nbytes

    def read(self) -> torch.Tensor:
        values = self.base.weight.read().float()
        values = values.mT.contiguous() if self.base.transposed else values
        for update in self.updates:
            # peft stacks A by expert, but interleaves the experts' columns of B.
            a = self.read_factor(update.a).unflatten(0, (update.experts, -1))[update.expert]
            b = self.read_factor(update.b)[:, update.expert :: update.experts]
            left, right = (a.T, b.T) if update.transposed else (b, a)
            values[update.target].addmm_(left[update.rows], right, alpha=update.scale)
        return values


def _read_factor(factor: Weight) -> torch.Tensor:
    if not (values := factor.read().float()).isfinite().all():
        raise factor.values.error("holds NaN or infinity")
    return values


def _read_settings(path: Path) -> dict[str, Any]:
    settings = read_json(path)
    if settings.get("peft_type") != "LORA":
        raise CheckpointError(f"{path}: peft_type is {settings.get('peft_type')!r}, not 'LORA'")
    refused = [key for key, value in settings.items() if value and key not in _UNDERSTOOD]
    if settings.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
        refused.append("init_lora_weights")
    if refused:
        raise CheckpointError(f"{path}: moekit cannot merge {refused[0]}={settings[refused[0]]!r}")
    alphas = settings.get("alpha_pattern") or {}
    if not isinstance(alphas, dict) or not all(
        type(alpha) in (int, float) for alpha in (settings.get("lora_alpha"), *alphas.values())
    ):
        raise CheckpointError(f"{path}: lora_alpha and alpha_pattern must give numbers")
    return settings


def find_adapter(name: str) -> tuple[Path, Path]:
    """Its configuration and its tensors."""
    files = Files.find(name, None)
    files.fetch([_TENSORS])
    return files.folder / _CONFIG, files.folder / _TENSORS


def merge_adapter(
    paths: Sequence[Path],
    skeleton: Any,
    dense: Mapping[str, Weight],
    sources: Mapping[str, str],
    layers: Sequence[Layer],
) -> tuple[dict[str, Weight], list[StreamedLayer]]:
    """Returns `dense` and `layers` with every tensor of the adapter applied. Reads only headers."""
    config, path = paths
    merger = _Merger(_read_settings(config), skeleton, dense, sources, layers)
    if not path.is_file():
        raise CheckpointError(f"{path} is missing")
    tensors = {
        key.removeprefix("base_model.model."): Weight(stored)
        for key, stored in read_header(path).items()
    }
    if not tensors:
        raise CheckpointError(f"{path} holds no tensors")
    # Whole weights first, since an update may apply on top of one.
    for key in sorted(tensors, key=lambda key: ".lora_" in key):
        tensors[key].expect_floats()
        if not (factor := re.fullmatch(r"(.*)\.lora_(embedding_)?([AB])(\.weight)?", key)):
            merger.replace(key.replace(".base_layer", ""), tensors[key])
            continue
        other = key[: factor.start(3)] + {"A": "B", "B": "A"}[factor[3]] + key[factor.end(3) :]
        if other not in tensors:
            raise tensors[key].values.error(f"has no {other} to go with it")
        if factor[3] == "A":
            merger.add(factor[1], tensors[key], tensors[other], is_embedding=bool(factor[2]))
    return merger.dense, merger.layers


class _Merger:
    def __init__(
        self,
        settings: Mapping[str, Any],
        skeleton: Any,
        dense: Mapping[str, Weight],
        sources: Mapping[str, str],
        layers: Sequence[Any],
    ) -> None:
        self.dense = dict(dense)
        self.layers: list[Any] = [
            dataclasses.replace(layer, experts=[list(expert) for expert in layer.experts])
            for layer in layers
        ]
        self._settings, self._sources = settings, sources
        self._modules = dict(skeleton.named_modules())
        tied = skeleton.all_tied_weights_keys.items()
        self._tied = {sources.get(name) for pair in tied for name in pair}
        # One layer's factors serve all of its experts in turn.
        self._read_factor = functools.lru_cache(maxsize=6)(_read_factor)

    def replace(self, parameter: str, weight: Weight) -> None:
        """A trained bias, or a weight from `modules_to_save`."""
        key = self._dense_key(parameter, weight)
        if any(self.dense[key] in layer.biases for layer in self.layers):
            raise weight.values.error("is a bias of the experts, which moekit cannot replace")
        weight.expect_shape(self.dense[key].shape)
        self.dense[key] = weight

    def add(self, path: str, a: Weight, b: Weight, is_embedding: bool) -> None:
        module = re.sub(r"(\.base_layer)+$", "", path)
        depth = path.count(".base_layer")
        if single := re.search(r"(layers\.\d+\.).*experts\.(\d+)\.(\w+)$", module):
            self._add_to_expert(module, single[1], int(single[2]), single[3], a, b)
            return
        if module not in self._modules and module.replace("language_model.", "") in self._modules:
            module = module.replace("language_model.", "")
        # peft wraps a module once for each parameter that it targets, the first innermost.
        owner, targets = self._modules.get(module), self._settings.get("target_parameters") or ()
        names = (f"{module}.{name}" for name in (owner._parameters if owner is not None else ()))
        wrapped = [n for n in names if any(f".{n}".endswith(f".{target}") for target in targets)]
        if depth >= max(len(wrapped), 1):
            raise a.values.error("matches none of the adapter's target_parameters")
        parameter = wrapped[-1 - depth] if wrapped else f"{module}.weight"
        label = parameter if wrapped else module
        for layer in self.layers:
            if parameter in layer.geometry.parameters:
                self._add_to_layer(layer, parameter, label, owner, a, b)
                return
        key = self._dense_key(parameter, a)
        shape = self.dense[key].shape[:: -1 if is_embedding else 1]
        update = self._update(label, a, b, shape)._replace(transposed=is_embedding)
        self.dense[key] = self._merged(Matrix(self.dense[key]), update).weight

    def _add_to_layer(
        self, layer: Any, parameter: str, label: str, owner: Any, a: Weight, b: Weight
    ) -> None:
        """One pair of factors for all the experts, as peft trains them on stacked weights."""
        geometry, shape = layer.geometry, owner.get_parameter(parameter.rpartition(".")[2]).shape
        if len(shape) != 3:
            raise a.values.error(f"adapts {parameter}, which moekit cannot merge")
        # peft knows that a stack is [in, out] only from this attribute.
        knows = getattr(owner, "is_transposed", False)
        update = self._update(label, a, b, shape[:0:-1] if knows else shape[1:], shape[0])
        update = update._replace(transposed=geometry.transposed and not knows)
        for index, matrices in enumerate(layer.experts):
            if parameter == geometry.parameters[-1]:
                parts = {-1: slice(None)}
            else:
                parts = dict(enumerate(_halves(geometry) if len(matrices) == 3 else [slice(None)]))
            for at, rows in parts.items():
                matrices[at] = self._merged(matrices[at], update._replace(expert=index, rows=rows))

    def _add_to_expert(
        self, module: str, block: str, expert: int, projection: str, a: Weight, b: Weight
    ) -> None:
        """A pair for one matrix, as peft trained them while each expert was a module."""
        layer = next((one for one in self.layers if block in one.geometry.name), None)
        role = _ROLES.get(projection)
        if layer is None or role is None or expert >= layer.geometry.num_experts:
            raise a.values.error(f"adapts {module}, which the model does not have")
        geometry, matrices = layer.geometry, layer.experts[expert]
        if role == 0 and not geometry.gating.gated:
            raise a.values.error(f"adapts {module}, but the model's experts have no gate")
        shape = geometry.intermediate_size, geometry.hidden_size
        update = self._update(module, a, b, shape[::-1] if role == 2 else shape)
        at = -1 if role == 2 else role if len(matrices) == 3 else 0
        if role < 2 and len(matrices) == 2 and geometry.gating.gated:
            update = update._replace(target=_halves(geometry)[role])
        matrices[at] = self._merged(matrices[at], update)

    def _dense_key(self, parameter: str, tensor: Weight) -> str:
        """Takes the model's name for a parameter, or the checkpoint's."""
        key = self._sources.get(parameter, parameter)
        if key not in self.dense:
            problem = f"adapts {parameter}, which the checkpoint does not hold as one tensor"
            raise tensor.values.error(problem)
        if key in self._tied:
            problem = f"adapts {parameter}, which is tied: merging would change its twin too"
            raise tensor.values.error(problem)
        return key

    def _update(
        self, label: str, a: Weight, b: Weight, shape: Sequence[int], count: int = 1
    ) -> _Update:
        rank = a.shape[0] // count if a.shape else 0
        fits = len(shape) == 2 and a.shape == (rank * count, shape[1])
        if not (rank and fits and b.shape == (shape[0], rank * count)):
            raise a.values.error(
                f"and its lora_B have the shapes {list(a.shape)} and {list(b.shape)}, which do not "
                f"fit {label}, of shape {list(shape)}"
            )
        patterns = (self._settings.get("alpha_pattern") or {}).items()
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", label))
        divisor = math.sqrt(rank) if self._settings.get("use_rslora") else rank
        return _Update(a, b, next(alphas, self._settings["lora_alpha"]) / divisor, count)

    def _merged(self, matrix: Matrix, update: _Update) -> Matrix:
        if isinstance(weight := matrix.weight, _Merged):
            return Matrix(dataclasses.replace(weight, updates=(*weight.updates, update)))
        return Matrix(_Merged(weight.values, matrix, (update,), self._read_factor))


def _halves(geometry: Any) -> list[slice]:
    """The gate's rows and the up projection's, in a fused matrix."""
    if geometry.gating.interleaved:
        return [slice(0, None, 2), slice(1, None, 2)]
    return [slice(geometry.intermediate_size), slice(geometry.intermediate_size, None)]
