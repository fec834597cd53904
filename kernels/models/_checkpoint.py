"""Opens a checkpoint of any kind and checks it against its model, reading only headers."""

import dataclasses
import functools
import math
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from moekit.kernels import checkpoints
from moekit.kernels.checkpoints import CheckpointError, Files, Layer, PackedDense, Weight
from moekit.kernels.formats import FLOAT_PACKED_FORMATS, FP8
from moekit.kernels.models._adapter import find_adapter, merge_adapter
from moekit.kernels.models._architectures import expert_layers
from moekit.kernels.models._from_gguf import describe
from moekit.kernels.models._gating import UnsupportedModelError
from moekit.kernels.models._matching import Matching
from moekit.kernels.models._multimodal import left_out, text_only

PathLike = str | os.PathLike[str]

# Models that ship a copy of another's code under a type of their own.
_MODEL_TYPE_ALIASES = {"kimi_k2": "deepseek_v3"}
_TEXT_LAYER = r"((model|language_model|text_model)\.)+layers\."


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
    gguf_metadata: Path | None = None  # The GGUF file, or its first part.
    adapter_files: Sequence[Path] = ()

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


def check_format(format: str | None, *, has_gpu: bool = False) -> None:
    formats = (*FLOAT_PACKED_FORMATS, FP8) if has_gpu else FLOAT_PACKED_FORMATS
    if format is not None and format not in formats:
        note = ', which needs load_model(..., device="cuda")' if format == FP8 else ""
        raise ValueError(f"format must be one of {', '.join(formats)}; got {format!r}{note}")


def open_checkpoint(
    name_or_dir: PathLike,
    gguf_file: PathLike | None = None,
    revision: str | None = None,
    *,
    verify: bool = True,
    adapter: PathLike | None = None,
    before_download: Callable[[Files, Any], object] = lambda files, skeleton: None,
) -> Checkpoint:
    """`before_download` may refuse a model on the hub, given its small files and its skeleton."""
    files, gguf_file, gguf = find_described_files(name_or_dir, gguf_file, revision)
    skeleton = read_skeleton(files)
    geometries = expert_layers(skeleton)
    if files.on_hub:
        before_download(files, skeleton)
    if packed := gguf_file is None and files.is_packed():
        folder = checkpoints.PackedFolder(files, len(geometries), verify=verify)
        matching = Matching(skeleton, folder.dense, folder.path)
        layers = [folder.layer(i, g, matching.biases(g)) for i, g in enumerate(geometries)]
    else:
        if gguf is None and gguf_file is not None:
            gguf = checkpoints.open_gguf(files, os.fspath(gguf_file))
        matrices = {name for geometry in geometries for name in geometry.parameters}
        tied = skeleton.all_tied_weights_keys
        names = (n for n in skeleton.state_dict() if n not in matrices and n not in tied)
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
    weights, sources = matching.dense(geometries), matching.sources()
    adapter_files = () if adapter is None else find_adapter(os.fspath(adapter))
    if adapter_files:
        if packed:
            raise CheckpointError(
                f"{files.name} is packed, and an adapter must be merged before quantising: give "
                "it to `moekit pack` or `load_model` with the original checkpoint"
            )
        weights, merged = merge_adapter(adapter_files, skeleton, weights, sources, layers)
        layers = list(merged)
    unused = _warn_of_the_rest(files, skeleton, unused)
    _warn_of_unused(files, unused, adapter)
    found = weights, layers, unused, sources
    packed_dense = folder.packed_dense if packed else PackedDense()
    metadata = gguf.first_part if gguf else None
    return Checkpoint(files, skeleton, *found, packed, packed_dense, metadata, adapter_files)


def _warn_of_unused(files: Files, names: Sequence[str], adapter: PathLike | None) -> None:
    if names:
        # One of each kind, or a stray layer's thousand tensors would hide a stray scale.
        kinds = {re.sub(r"\d+", "", name): name for name in sorted(names, reverse=True)}
        warnings.warn(
            f"{files.folder}: the model has no place for {len(names)} of the checkpoint's "
            f"tensors, such as {', '.join(sorted(kinds.values()))}",
            stacklevel=4,
        )
    # from_pretrained would apply it.
    if adapter is None and (files.folder / "adapter_config.json").is_file():
        warnings.warn(
            f"{files.folder} also holds a peft adapter, which is applied only if it is given as "
            "load_model(adapter=...)",
            stacklevel=4,
        )


def find_files(
    name_or_dir: PathLike, gguf_file: PathLike | None, revision: str | None
) -> tuple[Files, PathLike | None]:
    """A model that is named by its GGUF file lives in that file's folder."""
    name = os.fspath(name_or_dir)
    if name.endswith(".gguf") and gguf_file is None:
        gguf_file = Path(name).expanduser().absolute()
        name = str(gguf_file.parent)
    return Files.find(name, revision), gguf_file


def find_described_files(
    name_or_dir: PathLike, gguf_file: PathLike | None, revision: str | None
) -> tuple[Files, PathLike | None, Any]:
    """As `find_files`, with the open GGUF file if the configuration had to be read from it."""
    files, gguf_file = find_files(name_or_dir, gguf_file, revision)
    if gguf_file is not None and not _has_config(files):
        gguf = checkpoints.open_gguf(files, os.fspath(gguf_file))
        return describe(files.name, gguf.first_part, gguf.shapes()), gguf_file, gguf
    # The hub's GGUF files have not been downloaded.
    may_hold_gguf = files.on_hub or any(files.folder.glob("*.gguf"))
    if gguf_file is None and may_hold_gguf and not _has_config(files):
        raise CheckpointError(
            f"{files.name} has no config.json that describes a model: to load a GGUF file from it, "
            "give the file's name as gguf_file"
        )
    return files, gguf_file, None


def _has_config(files: Files) -> bool:
    """One beside a GGUF file may be another program's, or give only the model's type."""
    settings = files.read_config()[0] if (files.folder / "config.json").is_file() else {}
    return "model_type" in settings and len(settings) > 1


def _warn_of_the_rest(files: Files, skeleton: Any, unused: Sequence[str]) -> list[str]:
    """Says that only a multimodal model's text is loaded. Returns the tensors still unexplained."""
    parts = left_out(skeleton)
    if not parts and (
        "text_config" not in files.read_config()[0] or hasattr(skeleton.config, "text_config")
    ):
        return list(unused)
    in_text = [name for name in unused if re.match(_TEXT_LAYER, name)]
    warnings.warn(
        f"{files.name} is multimodal: only its text model is loaded, and "
        f"{' and '.join(parts) or 'the rest'} {'are' if len(parts) > 1 else 'is'} left out",
        stacklevel=4,
    )
    return in_text


def read_skeleton(files: Files) -> Any:
    skeleton = _skeleton(files)
    if not expert_layers(skeleton):
        raise UnsupportedModelError(
            f"{type(skeleton).__name__} has no layers with transformers' experts interface"
        )
    return skeleton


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
    is_causal = config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    multimodal = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not is_causal and not (
        config_class in multimodal
        and multimodal[config_class].__name__.endswith(("ForConditionalGeneration", "ForCausalLM"))
    ):
        raise UnsupportedModelError(f"{path}: {model_type} is not a causal language model")
    settings.pop("auto_map", None)  # Code from the checkpoint never runs.
    try:
        if model_type == "minimax_m2" and settings.get("rotary_dim"):  # 5.17 does not read it.
            head_dim = settings.get("head_dim", config_class.head_dim)
            settings.setdefault("partial_rotary_factor", settings["rotary_dim"] / head_dim)
        config = config_class.from_dict(config_class._decode_special_floats(settings))
        with torch.device("meta"):
            if is_causal:
                return transformers.AutoModelForCausalLM.from_config(config)
            return text_only(multimodal[config_class])._from_config(config)
    except Exception as error:  # Each configuration class has its own kinds.
        cause = f"{error} is unknown" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{path} does not describe a valid model: {cause}") from error
