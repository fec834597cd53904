"""Nested inputs and outputs, and copies that keep a tensor's layout."""

import dataclasses
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.utils import _pytree as pytree

from moekit.golden.compare import EXACT, compare

Inputs = list[Any]
Outputs = dict[str, Any]

_SAMPLE_ELEMENTS = 1 << 15
# A chunk stays in a CPU's cache, and keeps an accelerator busy for longer than its launch takes.
_CPU_CHUNK_ELEMENTS = 1 << 18
_DEVICE_CHUNK_ELEMENTS = 1 << 23
_UNCONDENSED_BYTES = 8 << 20
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Refused(Exception):
    """The code ran, but did something that rules a fair check out."""


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def is_dense(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def is_wide_float(value: Any) -> TypeGuard[torch.Tensor]:
    """Floats of 8 bits are codes, with next to no arithmetic of their own."""
    return is_dense(value) and value.is_floating_point() and value.element_size() > 1


def is_continuous(value: Any) -> TypeGuard[torch.Tensor]:
    """False for labels, masks and counts, even those stored as floats: they must not be varied."""
    return is_wide_float(value) and not all(torch.equal(c, c.round()) for [c] in chunks(value))


def total_bytes(values: Mapping[str, Any]) -> int:
    return sum(value.nbytes for value in values.values() if is_dense(value))


def chunk_elements(device: torch.device) -> int:
    return _CPU_CHUNK_ELEMENTS if device.type == "cpu" else _DEVICE_CHUNK_ELEMENTS


def chunks(*values: torch.Tensor, limit: int | None = None) -> Iterator[Sequence[torch.Tensor]]:
    """Matching views of tensors of one shape, in row-major order.

    Arithmetic on whole inputs or outputs goes through this, so that its temporaries stay small.
    Keep no new tensor for each chunk, however small: on glibc's heap it lands between the freed
    temporaries and stops their reuse, so that they add up to the size of the whole.
    """
    first, limit = values[0], limit or chunk_elements(values[0].device)
    if first.numel() <= limit:
        yield values
    elif step := limit // (first.numel() // len(first)):
        yield from zip(*(value.split(step) for value in values), strict=True)
    else:
        for parts in zip(*values, strict=True):
            yield from chunks(*parts, limit=limit)


def count(condition: Callable[..., torch.Tensor], *values: torch.Tensor) -> int:
    return sum(int(condition(*parts).count_nonzero()) for parts in chunks(*values))


def fill(
    target: torch.Tensor, function: Callable[..., torch.Tensor], *values: torch.Tensor
) -> torch.Tensor:
    """Writes an elementwise function of `values` to `target`."""
    for part, *parts in chunks(target.detach(), *values):
        overwrite(part, function(*parts))
    return target


def mapped(function: Callable[[torch.Tensor], torch.Tensor], values: torch.Tensor) -> torch.Tensor:
    """An elementwise function of `values`, with the same type and strides."""
    return fill(buffer_for(values), function, values)


def named_inputs(inputs: Inputs) -> dict[str, torch.Tensor]:
    leaves = pytree.tree_flatten_with_path(inputs)[0]
    return {f"input{pytree.keystr(path)}": leaf for path, leaf in leaves if is_dense(leaf)}


def map_inputs(function: Callable[[str, torch.Tensor], Any], inputs: Inputs) -> Inputs:
    def visit(path: Any, leaf: Any) -> Any:
        return function(f"input{pytree.keystr(path)}", leaf) if is_dense(leaf) else leaf

    visited: Inputs = pytree.tree_map_with_path(visit, inputs)
    return visited


def copied(inputs: Inputs, old: Mapping[str, torch.Tensor] | None = None) -> Inputs:
    """A copy with the same strides, in the tensors of `old` where they fit."""

    def copy(name: str, value: torch.Tensor) -> torch.Tensor:
        return overwrite(buffer_for(value, (old or {}).get(name)), value.detach())

    return map_inputs(copy, inputs)


def buffer_for(value: torch.Tensor, old: torch.Tensor | None = None) -> torch.Tensor:
    """An uninitialised tensor with the layout of `value`: `old`, if it has that layout."""
    if old is not None and same_layout(old, value):
        return old
    return value.new_empty_strided(value.shape, value.stride())


def overwrite(target: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Copies without raising the version counter, as a kernel would. `target` may be expanded."""
    distinct = tuple(slice(None if stride else 1) for stride in target.stride())
    target.data[distinct].copy_(values[distinct])
    return target


def strided(
    values: torch.Tensor, stride: Sequence[int], device: Any = None, dtype: Any = None
) -> torch.Tensor:
    """A copy with the given strides."""
    target = torch.empty_strided(
        values.shape, stride, dtype=dtype or values.dtype, device=device or values.device
    )
    return overwrite(target, values.detach())


def same_layout(left: torch.Tensor, right: torch.Tensor) -> bool:
    return (left.shape, left.stride(), left.dtype) == (right.shape, right.stride(), right.dtype)


def identical(left: torch.Tensor, right: torch.Tensor) -> bool:
    if (left.shape, left.dtype) != (right.shape, right.dtype):
        return False
    # Only NaN needs the slower way.
    return all(
        torch.equal(ours, theirs.to(ours.device)) or compare(ours, theirs, EXACT).ok
        for ours, theirs in chunks(left, right)
    )


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The elements' bits, as a vector of integers."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    flat = flat.as_strided((flat.numel(),), (1,))
    return flat.view(_INTEGER_OF_SIZE.get(tensor.itemsize, torch.int64))


def condensed(value: torch.Tensor) -> torch.Tensor:
    """Something small to remember a tensor by, on the host: itself, or a hash of each chunk."""
    if value.nbytes <= _UNCONDENSED_BYTES:
        return value.cpu()
    limit = chunk_elements(value.device)
    weights = torch.arange(1, limit + 1, device=value.device) * _HASH_MULTIPLIER
    weights = (weights ^ (weights >> 32)) | 1
    parts = bits(value).split(limit)
    hashes = weights.new_empty(len(parts))
    for index, part in enumerate(parts):
        hashes[index] = (part * weights[: len(part)]).sum()
    return hashes.cpu()


def flatten_output(value: Any, name: str = "output") -> Outputs:
    """Names each leaf. Tuples and lists count as the same, and numbers become tensors."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return {name: value if value.layout == torch.strided else value.to_dense()}
    if value is None or type(value) is str:
        return {name: value}
    if isinstance(value, torch.Tensor):
        raise Refused(
            f"{name} is a {type(value).__name__}: a tensor subclass can put its work off until "
            "after the clock has stopped"
        )
    if isinstance(value, int | float | complex | np.generic | np.ndarray):
        return {name: torch.from_numpy(np.array(value))}
    if isinstance(value, Mapping):
        children = {f"{name}[{key!r}]": item for key, item in value.items()}
    elif isinstance(value, tuple | list):
        children = {f"{name}[{index}]": item for index, item in enumerate(value)}
    elif dataclasses.is_dataclass(value):
        children = {f"{name}.{f.name}": getattr(value, f.name) for f in dataclasses.fields(value)}
    else:
        raise Refused(f"{name} is a {type(value).__name__}, not a tensor or a container of them")
    return {k: v for key, item in children.items() for k, v in flatten_output(item, key).items()}


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    width = tensor.shape[-1] if tensor.dim() else 1
    return tensor.reshape(tensor.numel() // max(width, 1), width)


def _sampled(shape: torch.Size, seed: int) -> tuple[slice, slice]:
    choice = random.Random(seed)
    row_step = min(math.ceil(shape.numel() / _SAMPLE_ELEMENTS), shape[:-1].numel())
    column_step = math.ceil(shape[-1] / _SAMPLE_ELEMENTS)
    return (
        slice(choice.randrange(row_step), None, row_step),
        slice(choice.randrange(column_step), None, column_step),
    )


def sample(value: Any, seed: int) -> Any:
    """A copy of a small output, or of evenly spaced rows of a large one from a seeded start."""
    if not is_dense(value):
        return value
    if value.numel() <= _SAMPLE_ELEMENTS:
        return value.detach().clone()
    return as_rows(value.detach())[_sampled(value.shape, seed)].clone()


def index_in_whole(index: tuple[int, ...], shape: torch.Size, seed: int) -> tuple[int, ...]:
    """Where an element of a sample lies in the output that it was taken from."""
    if shape.numel() <= _SAMPLE_ELEMENTS:
        return index
    row, column = (s.start + i * s.step for s, i in zip(_sampled(shape, seed), index, strict=True))
    return (*map(int, np.unravel_index(row, shape[:-1])), column)
