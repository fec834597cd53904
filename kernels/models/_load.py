"""`load_model`."""

from typing import Any

import torch
from transformers.utils.logging import tqdm

from moekit._machine import trim_heap
from moekit.kernels.base.cpu import CpuPool, pool_or_default
from moekit.kernels.base.torch.checks import checked_device
from moekit.kernels.checkpoints import Files, warn_of_growth
from moekit.kernels.models import graph, native, offload
from moekit.kernels.models._architectures import install_experts, replaced_parameters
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
from moekit.kernels.models._outline import Outline
from moekit.kernels.models._pretrained import without_experts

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
    has_gpu = not str(device).startswith("cpu")
    check_format(format, has_gpu=has_gpu)
    check_dense_format(dense_format)
    offload.check_share(stream_experts)
    if dense_format and has_gpu:
        raise ValueError(f"dense_format is for the CPU: leave it out with device={device!r}")
    device, pool = checked_device(device), pool_or_default(pool)
    chosen = checked_dtype(dtype or ("auto" if has_gpu else torch.float32))

    def request(stored: torch.dtype) -> Request:
        placement = gpu_experts, routing_counts, context, stream_experts
        return Request(format, dense_format, chosen or stored, device, *placement)

    def refuse_if_too_large(files: Files, skeleton: Any) -> None:
        if not files.is_packed():  # Only its headers tell a packed model's format.
            outline = Outline.from_config(files, skeleton, gguf_file is not None)
            plan(outline, request(outline.dtype), announce=False)

    checkpoint = open_checkpoint(
        name_or_dir,
        gguf_file,
        revision,
        verify=verify,
        adapter=adapter,
        before_download=refuse_if_too_large,
    )
    model = build_model(checkpoint, request(checkpoint.dtype), pool, attn_implementation)
    install_methods(model, pool)
    return model


def checked_dtype(dtype: Any) -> torch.dtype | None:
    """None stands for the checkpoint's."""
    if dtype not in ("auto", *_DTYPES, *_DTYPES.values()):
        raise ValueError(f"dtype must be {', '.join(_DTYPES)} or 'auto'; got {dtype!r}")
    return dtype if isinstance(dtype, torch.dtype) else _DTYPES.get(dtype)


def build_model(
    checkpoint: Checkpoint, request: Request, pool: CpuPool, attention: str | None
) -> Any:
    """The model with all its weights. Until `install_methods`, nothing refers to this object."""
    layers, dtype, device = checkpoint.layers, request.dtype, request.device
    placement, on_cpu = plan(Outline.from_checkpoint(checkpoint), request), device.type == "cpu"
    warn_of_growth(layers, request.format, placement, dtype)
    dense_format = choose_dense_format(checkpoint, request.dense_format) if on_cpu else None
    unread = replaced_weights(checkpoint) if dense_format else set()
    with torch.inference_mode(False):  # A tied head must be able to see edits of its embedding.
        model = without_experts(checkpoint, dtype, attention, unread).to(device)
    if dense_format:
        pack_linears(model, checkpoint, dense_format, pool)
    if on_cpu and dtype is torch.float32:
        narrow_linears(model, pool)
    trim_heap()  # Or the weights that were just replaced would add to the peak.
    for layer, on_gpu in zip(tqdm(layers, desc="Loading experts"), placement, strict=True):
        module = PackedExperts(layer, on_gpu, request.format, pool, dtype, device)
        module.replaced = replaced_parameters(checkpoint.skeleton, layer.geometry)
        install_experts(model, layer.geometry, module)
    join_layers(model, request.stream_experts, dtype)
    trim_heap()
    for part in (*model.modules(), *model.parameters()):
        # Or transformers would give our layers random weights when it loads an adapter.
        part._is_hf_initialized = True
    return model.requires_grad_(False).eval()


def install_methods(model: Any, pool: CpuPool) -> None:
    """Gives the model the native step or the graphs, and the methods that know packed weights."""
    replace_methods(model)
    if model.device.type == "cpu":
        native.install(model, pool)
    else:
        graph.install(model)
