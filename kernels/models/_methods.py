"""Replaces the methods of a transformers model that would overlook packed or narrowed weights."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import transformers

from moekit.kernels.cpu_matmul import packed_bytes
from moekit.kernels.models._linear import PackedLinear, WideningLinear
from moekit.kernels.models._module import PackedExperts
from moekit.kernels.models._narrow import widened
from moekit.kernels.models._reference import ModelReference


def replace_methods(model: torch.nn.Module) -> None:
    """On the model, and on each model inside it that holds packed weights."""
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel) and any(_packed(part)):
            reference = ModelReference(part)
            for name in _METHODS:
                setattr(part, name, functools.partial(_call, name, reference))


def _call(name: str, model: ModelReference, /, *arguments: Any, **options: Any) -> Any:
    return _METHODS[name](model(), *arguments, **options)


def _packed(model: torch.nn.Module) -> Iterator[PackedExperts | PackedLinear]:
    return (part for part in model.modules() if isinstance(part, PackedExperts | PackedLinear))


def save_pretrained(model: Any, *arguments: Any, **options: Any) -> NoReturn:
    raise NotImplementedError(
        "save_pretrained would leave out the packed weights: store the model with `moekit pack`"
    )


def num_parameters(
    model: Any, only_trainable: bool = False, *arguments: Any, **options: Any
) -> int:
    count: int = type(model).num_parameters(model, only_trainable, *arguments, **options)
    for part in () if only_trainable else _packed(model):
        if isinstance(part, PackedExperts):
            count += sum(parameter.numel() for parameter in part.replaced.values())
        elif "weight" not in part._parameters:  # A tied head is counted with its embedding.
            count += part.out_features * part.in_features
    return count


def get_memory_footprint(model: Any, return_buffers: bool = True) -> int:
    size: int = type(model).get_memory_footprint(model, return_buffers)
    for part in model.modules():
        if isinstance(part, WideningLinear) and part.matrix is not part.weight:
            size += part.matrix.nbytes
    for part in _packed(model):
        if isinstance(part, PackedLinear):
            size += packed_bytes(part.matrix.format, *part.matrix.shape)
            continue
        size += sum(layer.nbytes for layer in (part.cpu_layer, part.gpu_layer) if layer)
        if not return_buffers:  # Unquantised GPU experts are weights, though held as buffers.
            size += sum(buffer.nbytes for buffer in part.buffers() if buffer.is_floating_point())
    return size


def _in_float32(name: str) -> Callable[..., Any]:
    """A new head or adapter gets the type of the weight beside it, and must not be bf16."""

    def method(model: Any, *arguments: Any, **options: Any) -> Any:
        with widened(model.parameters() if model.dtype is torch.float32 else ()):
            return getattr(type(model), name)(model, *arguments, **options)

    return method


_METHODS: dict[str, Callable[..., Any]] = {
    **{
        method.__name__: method
        for method in (save_pretrained, num_parameters, get_memory_footprint)
    },
    **{
        name: _in_float32(name)
        for name in ("resize_token_embeddings", "load_adapter", "add_adapter")
    },
}
