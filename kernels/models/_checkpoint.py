"""Opens a checkpoint of any kind and checks it against its model, reading only headers."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from moekit.kernels.models import _encodings, _packed
from moekit.kernels.models._files import Files
from moekit.kernels.models._gating import UnsupportedModelError, is_experts
from moekit.kernels.models._layers import Geometry, Layer, StreamedLayer
from moekit.kernels.models._matching import Matching
from moekit.kernels.models._stored import (
    INDEX_FILE,
    SINGLE_FILE,
    CheckpointError,
    read_folder,
    read_json,
)
from moekit.kernels.models._weights import Weight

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
    packed: bool = False

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.skeleton.dtype
        return dtype

    def read_dense(self, name: str) -> torch.Tensor:
        """Quantised ones take the checkpoint's own type, so that packing them changes nothing."""
        weight = self.dense[name]
        return weight.read().to(self.dtype) if weight.quantised else weight.read()


def open_checkpoint(
    name_or_dir: PathLike, gguf_file: PathLike | None = None, revision: str | None = None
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
    skeleton, quantisation = _skeleton(files.folder / "config.json")
    geometries = [Geometry.of(*item) for item in skeleton.named_modules() if is_experts(item[1])]
    if not geometries:
        raise UnsupportedModelError(
            f"{type(skeleton).__name__} has no layers with transformers' experts interface"
        )

    def safetensors() -> Matching:
        files.fetch_safetensors()
        weights = _encodings.decode(read_folder(files.folder), quantisation, files.folder)
        single = (files.folder / SINGLE_FILE).is_file()
        return Matching(skeleton, weights, files.folder / (SINGLE_FILE if single else INDEX_FILE))

    layers: list[Layer]
    if packed := gguf_file is None and (files.folder / _packed.MANIFEST).is_file():
        dense, paths = _packed.read(files, len(geometries))
        matching = Matching(skeleton, dense, files.folder / _packed.MANIFEST)
        mmap = _packed.must_map(paths) or None
        layers = [
            _packed.PackedLayer(geometry, matching.biases(geometry), path, mmap)
            for geometry, path in zip(geometries, paths, strict=True)
        ]
    else:
        if gguf_file is None:
            experts = matching = safetensors()
        else:
            experts = gguf = _open_gguf(files, os.fspath(gguf_file))
            rest = gguf.dense(skeleton)
            matching = safetensors() if rest is None else Matching(skeleton, rest, gguf.path)
        layers = [StreamedLayer(g, matching.biases(g), experts.experts(g)) for g in geometries]
    return Checkpoint(files, skeleton, matching.dense(geometries), layers, matching.unused, packed)


def _open_gguf(files: Files, name: str) -> Any:
    try:
        from moekit.kernels.models import _gguf
    except ModuleNotFoundError as error:
        raise CheckpointError(f"reading {name} needs the gguf package: pip install gguf") from error
    path = Path(name).expanduser()
    if not path.is_file() and not path.is_absolute():
        files.fetch(_gguf.split_names(name))
        path = files.folder / name
    return _gguf.GgufFile(path)


def _skeleton(path: Path) -> tuple[Any, dict[str, Any]]:
    """The model without weights, and the checkpoint's quantisation settings."""
    settings = read_json(path)
    quantisation = pop_quantisation(settings)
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
        config = config_class.from_dict(config_class._decode_special_floats(settings))
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(config), quantisation
    except Exception as error:  # Each configuration class has its own kinds.
        raise CheckpointError(f"{path} does not describe a valid model: {error}") from error


def pop_quantisation(settings: dict[str, Any]) -> dict[str, Any]:
    inner = (settings.get("text_config") or {}).pop("quantization_config", None)
    return settings.pop("quantization_config", None) or inner or {}
