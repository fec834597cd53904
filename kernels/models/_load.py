"""`load_model`."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.logging import tqdm

from moekit.kernels.checkpoints import CheckpointError, Files, read_json, warn_of_growth
from moekit.kernels.cpu_moe import CpuPool, default_pool
from moekit.kernels.models import graph, native, offload
from moekit.kernels.models._architectures import drop_matrices, install_experts, replaced_parameters
from moekit.kernels.models._checkpoint import Checkpoint, PathLike, check_format, open_checkpoint
from moekit.kernels.models._dense import (
    check_dense_format,
    choose_dense_format,
    pack_linears,
    replaced_weights,
)
from moekit.kernels.models._linear import narrow_linears
from moekit.kernels.models._memory_plan import Request, plan
from moekit.kernels.models._methods import replace_methods
from moekit.kernels.models._module import PackedExperts, join_layers
from moekit.kernels.models._multimodal import left_out, text_only
from moekit.kernels.models._outline import Outline

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_model(
    name_or_dir: PathLike,
    format: str | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str = "cpu",
    *,
    adapter: PathLike | None = None,
    dense_format: str | None = None,
    gguf_file: PathLike | None = None,
    gpu_experts: Any = 0,
    routing_counts: Any = None,
    stream_experts: float | str = "auto",
    context: int | None = None,
    pool: CpuPool | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
    verify: bool = True,
    _into: Any = None,
) -> Any:
    """Returns a transformers causal language model, for inference, whose experts run on moekit.

    Args:
        name_or_dir: A Hugging Face name, a checkpoint's folder, a GGUF file, or a folder from
            `moekit pack`.
        format: What the experts become: "int8", "int4", "bf16", or with a GPU "fp8", under which
            the CPU's are int8. By default the CPU's are int8, and the GPU's are in `dtype`. Unless
            this is "bf16", four-bit groups keep their stored values, and so does FP8 on the GPU. A
            packed model has its own.
        dtype: The type that all else computes in: by default float32 on the CPU, and on a GPU the
            checkpoint's, which "auto" also means.
        device: Where all but the CPU's experts live: "cpu" or a CUDA device.
        adapter: A peft LoRA's folder or Hugging Face name. It is merged before any quantising.
        dense_format: What attention's projections, shared experts, dense MLPs and the head become
            on the CPU: "int8" or "int4". By default they stay exact, or as a packed model has them.
        gguf_file: A GGUF file to take the weights from: a path, or a name in the model's folder.
        gpu_experts: How many experts of each layer live on the GPU, or a bool mask of shape
            [experts] or [expert layers, experts]. "auto" places all that fit, and prints its plan.
        routing_counts: From `count_routing`. It puts the busiest experts on the GPU.
        stream_experts: The share of the CPU's experts that a long prompt copies to the GPU and runs
            there, from 0 to 1. "auto" chooses it from the prompt's length and measured rates.
        context: The tokens that the device must have room for beside the weights: by default 8192
            with "auto". It does not limit what the model accepts.
        pool: The threads that run the CPU's experts.
        revision: The branch, tag or commit of a model on the hub.
        attn_implementation: As in `from_pretrained`.
        verify: Whether a packed model is checked against its checksums, which reads all of it.
    """
    check_format(format, has_gpu=str(device) != "cpu")
    check_dense_format(dense_format)
    offload.check_share(stream_experts)
    if pool is not None and not isinstance(pool, CpuPool):
        raise TypeError(f"pool must be a CpuPool, got {pool!r}")
    if dense_format and str(device).startswith("cuda"):
        raise ValueError(f"dense_format is for the CPU: leave it out with device={device!r}")
    device = _device(device)
    if dtype not in (None, "auto", *_DTYPES, *_DTYPES.values()):
        raise ValueError(f"dtype must be {', '.join(_DTYPES)} or 'auto'; got {dtype!r}")
    asked = dtype or (torch.float32 if device.type == "cpu" else "auto")

    def request(outline: Outline) -> Request:
        chosen = _DTYPES.get(asked, outline.dtype) if isinstance(asked, str) else asked
        wishes = gpu_experts, routing_counts, context, stream_experts != 0
        return Request(format, dense_format, chosen, device, *wishes)

    def require_room(files: Files, skeleton: Any) -> None:
        if not files.is_packed():  # Only its headers tell a packed model's format.
            outline = Outline.from_config(files, skeleton, gguf_file is not None)
            plan(outline, request(outline), announce=False)

    checkpoint = open_checkpoint(
        name_or_dir,
        gguf_file,
        revision,
        verify=verify,
        adapter=adapter,
        before_download=require_room,
    )
    outline, layers = Outline.from_checkpoint(checkpoint), checkpoint.layers
    placement, dtype = plan(outline, request(outline)), request(outline).dtype

    warn_of_growth(layers, format)
    dense_format = choose_dense_format(checkpoint, dense_format) if device.type == "cpu" else None
    unread = replaced_weights(checkpoint) if dense_format else set()
    with torch.inference_mode(False):  # A tied head must be able to see edits of its embedding.
        model = _without_experts(checkpoint, dtype, attn_implementation, unread).to(device)
    if _into is not None:  # The object that `from_pretrained` will return: see _quantizer.py.
        _into.__class__, _into.__dict__ = type(model), vars(model)
        model = _into
    if dense_format:
        pack_linears(model, checkpoint, dense_format, pool)
    if device.type == "cpu" and dtype is torch.float32:
        narrow_linears(model, pool or default_pool())
    for layer, on_gpu in zip(tqdm(layers, desc="Loading experts"), placement, strict=True):
        module = PackedExperts(layer, on_gpu, format, pool, dtype, device)
        module.replaced = replaced_parameters(checkpoint.skeleton, layer.geometry)
        install_experts(model, layer.geometry, module)
    join_layers(model, stream_experts, dtype)
    replace_methods(model)
    for part in (*model.modules(), *model.parameters()):
        # Or transformers would give our layers random weights when it loads an adapter.
        part._is_hf_initialized = True
    model.requires_grad_(False).eval()
    if device.type == "cpu":
        native.install(model, pool or default_pool())
    else:
        graph.install(model)
    return model


def _device(name: torch.device | str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be the CPU or a CUDA device, got {name!r}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {name!r}, but torch sees {torch.cuda.device_count()} GPUs")
    return device


@dataclasses.dataclass
class _Unread:
    """transformers takes `tensor[...]` when it needs the values, as with a safetensors slice."""

    checkpoint: Checkpoint
    name: str

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.checkpoint.read_dense(self.name)[index]


def _without_experts(
    checkpoint: Checkpoint, dtype: torch.dtype, attention: str | None, unread: set[str]
) -> Any:
    """Lets transformers load all the rest, with its own renamings, ties and float32 exceptions."""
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
        warnings.warn(f"{folder}: transformers left out {', '.join(sorted(stray))}", stacklevel=3)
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
        warnings.warn(f"{path.name} is left out: {error}", stacklevel=4)
        return None
