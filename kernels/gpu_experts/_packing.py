"""Puts source weights on the device, and reads them back."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moekit.kernels.base.torch.checks import check_shape, check_tensor
from moekit.kernels.cpu_moe import CpuExperts, Spec, sources, unpack_expert
from moekit.kernels.formats import FP8, fp8
from moekit.kernels.formats.fp8 import Fp8Blocks
from moekit.kernels.gpu_experts import _spec
from moekit.kernels.gpu_experts._weights import Weights


def on_cpu(source: Any) -> Any:
    """Moves a tensor, or those in a tuple. Anything else is left for the packer to refuse."""
    if isinstance(source, Tensor):
        return source if source.is_meta else source.cpu()
    if not isinstance(source, tuple | list):
        return source
    parts = [on_cpu(part) for part in source]
    return type(source)(*parts) if hasattr(source, "_fields") else tuple(parts)


def copy_packed(layer: CpuExperts, device: torch.device) -> dict[str, Tensor]:
    tensors = _spec.allocate(layer.spec, device)
    for target, pieces in zip(tensors.values(), layer.memory(), strict=True):
        columns = target.split([piece.shape[1] for piece in pieces], 1)
        for part, piece in zip(columns, pieces, strict=True):
            part.copy_(piece)
    return tensors | _spec.join_biases(layer.spec, layer.biases, device)


def _values(name: str, matrix: Any) -> Tensor:
    if isinstance(matrix, Fp8Blocks):
        check_tensor(f"{name}.values", matrix.values, [torch.float8_e4m3fn])
        check_tensor(f"{name}.scales", matrix.scales)
        return matrix.values
    check_tensor(name, matrix)
    values: Tensor = matrix
    return values


def _in_fp8(name: str, matrix: Any, shape: tuple[int, int], device: torch.device) -> Fp8Blocks:
    check_shape(name, _values(name, matrix), shape)
    if not isinstance(matrix, Fp8Blocks):
        return fp8.quantize(matrix.detach().to(device))
    check_shape(f"{name}.scales", matrix.scales, [fp8.blocks(side) for side in shape])
    return Fp8Blocks(matrix.values.detach().to(device), matrix.scales.detach().to(device))


def _is_finite(matrix: Fp8Blocks) -> bool:
    has_nan = (matrix.values.view(torch.uint8) & 0x7F).amax() == 0x7F
    return bool(matrix.scales.isfinite().all() & ~has_nan)


def _fp8_parts(weights: Weights, slot: int) -> Iterator[Fp8Blocks]:
    """Views of a slot's gate (if it has one), up and down."""
    for matrix in weights.gate_up, weights.down:
        assert matrix.scales is not None
        values = matrix.data[slot, :, : matrix.columns].chunk(matrix.parts)
        yield from map(Fp8Blocks, values, matrix.scales[slot])


def pack_fp8(
    triples: Iterable[Any],
    num_experts: int,
    activation: str,
    biases: Mapping[str, Any],
    expert_map: Any,
    device: torch.device,
) -> tuple[Spec, dict[str, Tensor]]:
    by_slot = sources.by_slot(expert_map, num_experts)

    def start(matrices: Sequence[Any]) -> tuple[Spec, dict[str, Tensor]]:
        rows, columns = sources.first_shape(_values("gate", matrices[0]))
        spec = _spec.Fp8Spec(FP8, len(by_slot), columns, rows, activation)
        chosen = sources.biases_by_slot(spec, biases, num_experts, by_slot)
        return spec, _spec.allocate(spec, device) | _spec.join_biases(spec, chosen, device)

    def add(
        layer: tuple[Spec, dict[str, Tensor]], expert: int, slots: list[int], given: Sequence[Any]
    ) -> None:
        shapes, weights, matrices = layer[0].matrix_shapes, _spec.as_weights(*layer), []
        for (name, shape), matrix in zip(shapes.items(), given, strict=True):
            matrices.append(_in_fp8(name, matrix, shape, device))
            if slots and not _is_finite(matrices[-1]):
                raise ValueError(f"{name} of expert {expert} has a value that is not finite")
        for slot in slots:
            for target, matrix in zip(_fp8_parts(weights, slot), matrices, strict=True):
                target.values.copy_(matrix.values)
                target.scales.copy_(matrix.scales)

    return sources.consume(triples, num_experts, activation, by_slot, start, add)


def dequantize(weights: Weights, slot: int) -> list[Tensor]:
    """A slot's gate (if it has one), up and down, in float32. The CPU decodes its own formats."""
    inward, down = weights.gate_up, weights.down
    if down.format == FP8:
        return [fp8.dequantize(part) for part in _fp8_parts(weights, slot)]
    types = [str(matrix.scale_type).removeprefix("torch.") for matrix in (inward, down)]
    spec = Spec(
        *(f"{inward.format}+{down.format}", 1, down.rows, down.columns, weights.activation),
        *(inward.table, types[0], down.table, types[1]),
    )
    parts = unpack_expert(spec, inward.data[slot].cpu(), down.data[slot].cpu())
    return [part.to(weights.device) for part in parts]
