"""The methods of a transformers model that would overlook packed weights, and their replacements."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import transformers

from moekit.kernels.cpu_matmul import packed_bytes
from moekit.kernels.models._linear import PackedLinear, WideningLinear
from moekit.kernels.models._module import PackedExperts


def replace_methods(model: torch.nn.Module) -> None:
    """On the model, and on each model inside it that holds packed weights."""
    methods = save_pretrained, num_parameters, get_memory_footprint, resize_token_embeddings
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel) and any(_packed(part)):
            for method in methods:
                # A strong reference would keep the weights until the next garbage collection.
                setattr(part, method.__name__, functools.partial(_call, method, weakref.ref(part)))


def _call(method: Any, model: Any, /, *arguments: Any, **options: Any) -> Any:
    return method(model(), *arguments, **options)


def _packed(model: torch.nn.Module) -> Iterator[PackedExperts | PackedLinear]:
    return (part for part in model.modules() if isinstance(part, PackedExperts | PackedLinear))


def save_pretrained(model: Any, *arguments: Any, **options: Any) -> NoReturn:
    raise NotImplementedError(
        "save_pretrained would leave out the packed weights: store the model with `moekit pack`"
    )


def num_parameters(model: Any, only_trainable: bool = False, *arguments: Any, **options: Any) -> int:
    count: int = type(model).num_parameters(model, only_trainable, *arguments, **options)
    for part in () if only_trainable else _packed(model):
        if isinstance(part, PackedExperts):
            count += sum(parameter.numel() for parameter in part.replaced.values())
        elif "weight" not in part._parameters:  # A tied head is counted with its embedding.
            count += part.out_features * part.in_features
    return count


def get_memory_footprint(model: Any, return_buffers: bool = True) -> int:
    size: int = type(model).get_memory_footprint(model, return_buffers)
    for part in _packed(model):
        if isinstance(part, PackedLinear):
            size += packed_bytes(part.matrix.format, *part.matrix.shape)
            continue
        size += part.cpu_layer.nbytes if part.cpu_layer else 0
        if not return_buffers:  # The GPU's experts are weights, although they are held as buffers.
            size += sum(buffer.nbytes for buffer in part.buffers() if buffer.is_floating_point())
    return size


def resize_token_embeddings(model: Any, *arguments: Any, **options: Any) -> Any:
    """transformers builds the new head from the old one's weight, which must be an ordinary one."""
    head = model.get_output_embeddings()
    if any(value is not None for value in (*arguments[:2], *options.values())):
        if isinstance(head, WideningLinear):
            head.weight.data = head.weight.data.to(model.dtype)
    return type(model).resize_token_embeddings(model, *arguments, **options)
