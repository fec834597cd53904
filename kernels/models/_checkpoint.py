"""Opens a checkpoint of any kind and checks it against its model, reading only headers."""

import dataclasses
import functools
import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from moekit.kernels import checkpoints
from moekit.kernels.checkpoints import CheckpointError, Files, Geometry, Layer, PackedDense, Weight
from moekit.kernels.formats import FLOAT_PACKED_FORMATS
from moekit.kernels.models._gating import UnsupportedModelError, find_gating, is_experts
from moekit.kernels.models._matching import MATRICES, Matching

PathLike = str | os.PathLike[str]

# Models that ship a copy of another's code under a type of their own.
_MODEL_TYPE_ALIASES = {"kimi_k2": "deepseek_v3"}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    files: Files
    skeleton: Any  # The model on the meta device.
    dense: Mapping[str, Weight]  # All but the experts' matrices.
    layers: Sequence[Layer]
    unused: Sequence[str]  # Tensors that the model has no place for.
    sources: Mapping[str, str]  # The key in `dense` of each parameter that is stored whole.
    packed: bool = False
    packed_dense: PackedDense = dataclasses.field(default_factory=PackedDense)

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """The configuration's, or if it has none, that of the largest unquantised weight."""
        settings = self.files.read_config()[0]
        parts = settings, settings.get("text_config") or {}
        dtype: torch.dtype = self.skeleton.dtype
        if any(part.get(key) for part in parts for key in ("dtype", "torch_dtype")):
            return dtype
        plain = (weight.values for weight in self.dense.values() if not weight.quantised)
        halves = torch.bfloat16, torch.float16
        largest = max(plain, key=lambda values: math.prod(values.shape), default=None)
        return largest.dtype if largest and largest.dtype in halves else dtype

    def read_dense(self, name: str) -> torch.Tensor:
        """Quantised ones take the checkpoint's own type, so that packing them changes nothing."""
        weight = self.dense[name]
        return weight.read().to(self.dtype) if weight.quantised else weight.read()


def check_format(format: str | None) -> None:
    if format is not None and format not in FLOAT_PACKED_FORMATS:
        raise ValueError(f"format must be one of {', '.join(FLOAT_PACKED_FORMATS)}; got {format!r}")


def open_checkpoint(
    name_or_dir: PathLike,
    gguf_file: PathLike | None = None,
    revision: str | None = None,
    *,
    verify: bool = True,
) -> Checkpoint:
    name = os.fspath(name_or_dir)
    if name.endswith(".gguf") and gguf_file is None:
        path = Path(name).expanduser().absolute()
        if path.is_file() and not path.with_name("config.json").is_file():
            raise CheckpointError(
                f"{name} has no config.json beside it: name the original model, and give this "
                "file as gguf_file"
            )
        name, gguf_file = str(path.parent), path
    files = Files.find(name, revision)
    skeleton = _skeleton(files)
    geometries = [_geometry(*item) for item in skeleton.named_modules() if is_experts(item[1])]
    if not geometries:
        raise UnsupportedModelError(
            f"{type(skeleton).__name__} has no layers with transformers' experts interface"
        )
    if packed := gguf_file is None and files.is_packed():
        folder = checkpoints.PackedFolder(files, len(geometries), verify=verify)
        matching = Matching(skeleton, folder.dense, folder.path)
        layers = [folder.layer(i, g, matching.biases(g)) for i, g in enumerate(geometries)]
    else:
        gguf = None if gguf_file is None else checkpoints.open_gguf(files, os.fspath(gguf_file))
        tied = skeleton.all_tied_weights_keys
        names = (n for n in skeleton.state_dict() if not n.endswith(MATRICES) and n not in tied)
        dense = gguf.dense(skeleton.config.to_dict(), names) if gguf else None
        if gguf and dense:
            matching = Matching(skeleton, dense, gguf.path)
        else:
            matching = Matching(skeleton, *files.read_safetensors())
        experts = (gguf or matching).experts
        layers = [checkpoints.StreamedLayer(g, matching.biases(g), experts(g)) for g in geometries]
        if gguf and dense:
            matching.unused += gguf.unused()
        elif gguf and (unused := gguf.unused()):
            warnings.warn(
                f"{gguf.path} gives this model only its experts, and the rest comes from "
                f"{matching.origin}: {len(unused)} of its tensors are left out, such as "
                f"{unused[0]}",
                stacklevel=3,
            )
    unused = [*matching.unused, *(folder.left_out if packed else ())]
    found = matching.dense(geometries), layers, unused, matching.sources()
    _warn_of_unused(files, unused)
    packed_dense = folder.packed_dense if packed else PackedDense()
    return Checkpoint(files, skeleton, *found, packed, packed_dense)


def _warn_of_unused(files: Files, names: Sequence[str]) -> None:
    if names:
        # One of each kind, or a stray layer's thousand tensors would hide a stray scale.
        kinds = {re.sub(r"\d+", "", name): name for name in sorted(names, reverse=True)}
        warnings.warn(
            f"{files.folder}: the model has no place for {len(names)} of the checkpoint's "
            f"tensors, such as {', '.join(sorted(kinds.values()))}",
            stacklevel=4,
        )
    if (files.folder / "adapter_config.json").is_file():  # from_pretrained would apply it.
        warnings.warn(
            f"{files.folder} also holds a peft adapter, which is applied only if it is given as "
            "load_model(adapter=...)",
            stacklevel=4,
        )


def _geometry(name: str, module: Any) -> Geometry:
    gating, transposed = find_gating(module), module.is_transposed
    experts, hidden, intermediate = (module.down_proj.mT if transposed else module.down_proj).shape
    return Geometry(name, experts, hidden, intermediate, gating, transposed, module.has_bias)


def _skeleton(files: Files) -> Any:
    """The model without weights."""
    path, (settings, _) = files.folder / "config.json", files.read_config()
    model_type = str(settings.pop("model_type", None))
    model_type = _MODEL_TYPE_ALIASES.get(model_type, model_type)
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnsupportedModelError(
            f"{path}: transformers {transformers.__version__} has no model type {model_type!r}"
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    if config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedModelError(f"{path}: {model_type} is not a causal language model")
    settings.pop("auto_map", None)  # Code from the checkpoint never runs.
    try:
        if model_type == "minimax_m2" and settings.get("rotary_dim"):  # 5.17 does not read it.
            head_dim = settings.get("head_dim", config_class.head_dim)
            settings.setdefault("partial_rotary_factor", settings["rotary_dim"] / head_dim)
        config = config_class.from_dict(config_class._decode_special_floats(settings))
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(config)
    except Exception as error:  # Each configuration class has its own kinds.
        cause = f"{error} is unknown" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{path} does not describe a valid model: {cause}") from error
