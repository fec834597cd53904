"""Has transformers load all of a checkpoint but its experts."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from moekit.kernels.checkpoints import CheckpointError, read_json
from moekit.kernels.models._architectures import drop_matrices
from moekit.kernels.models._checkpoint import Checkpoint
from moekit.kernels.models._multimodal import left_out, text_only


@dataclasses.dataclass
class _Unread:
    """transformers takes `tensor[...]` when it needs the values, as with a safetensors slice."""

    checkpoint: Checkpoint
    name: str

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.checkpoint.read_dense(self.name)[index]


def without_experts(
    checkpoint: Checkpoint, dtype: torch.dtype, attention: str | None, unread: set[str]
) -> Any:
    """With transformers' renamings, ties and float32 exceptions. `unread` weights stay empty."""
    skeleton, folder = checkpoint.skeleton, checkpoint.files.folder
    state: dict[str, Any] = {name: _Unread(checkpoint, name) for name in checkpoint.dense}
    for name in (name for layer in checkpoint.layers for name in layer.geometry.parameters):
        # One value with no strides takes no memory, and spares the weight a random initialisation.
        state[name] = torch.zeros((), dtype=dtype).expand(skeleton.get_parameter(name).shape)
    for name in unread:
        state[name] = torch.zeros((), dtype=dtype).expand(checkpoint.dense[name].shape)
    model_class = text_only(type(skeleton)) if left_out(skeleton) else type(skeleton)
    model, report = model_class.from_pretrained(
        None,
        config=skeleton.config,
        state_dict=state,
        dtype=dtype,
        generation_config=read_generation_config(folder),
        attn_implementation=attention,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise CheckpointError(f"{folder}: tensor {min(report['missing_keys'])} is missing")
    if stray := report["unexpected_keys"]:  # Matching foresees these, unless transformers changes.
        warnings.warn(f"{folder}: transformers left out {', '.join(sorted(stray))}", stacklevel=4)
    for layer in checkpoint.layers:
        drop_matrices(model, layer.geometry)  # `to` would give the stand-ins their size.
    model.name_or_path = model.config.name_or_path = checkpoint.files.name
    return model


def read_generation_config(folder: Path) -> Any:
    """As in transformers, a model loads without a readable one. It may have a byte order mark."""
    if not (path := folder / "generation_config.json").is_file():
        return None
    try:
        return transformers.GenerationConfig.from_dict(read_json(path))
    except (ValueError, TypeError) as error:
        warnings.warn(f"{path.name} is left out: {error}", stacklevel=5)
        return None
