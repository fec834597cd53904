"""The quantised safetensors encodings: FP8, MXFP4, NVFP4, compressed-tensors, GPTQ and AWQ."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch

from moekit.kernels.checkpoints._integers import Awq, Gptq, PackedInt
from moekit.kernels.checkpoints._stored import CheckpointError, Stored
from moekit.kernels.checkpoints._weights import (
    MXFP4,
    Scheme,
    Weight,
    halved_e8m0,
    scaled_e2m1,
)
from moekit.kernels.formats import fp8
from moekit.kernels.formats.group4 import GROUP_SIZE

_METHODS = ("fp8", "mxfp4", "compressed-tensors", "modelopt", "modelopt_fp4", "gptq", "awq")
_EIGHT_BIT = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)
_NVFP4_GROUP = 16
_CACHED_VALUES = 1 << 19
# moekit chooses its own activation scales, and the attention cache is not quantised.
_ACTIVATION_SUFFIXES = (
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    "activation_scale",
    ".k_scale",
    ".v_scale",
)
# Without these a weight would be wrong, so none may be left over.
_SCALE_SUFFIXES = (
    ".weight_scale",
    ".weight_scale_2",
    "_scale_inv",
    ".weight_global_scale",
    ".pre_quant_scale",
    ".qzeros",
)


@dataclasses.dataclass(frozen=True)
class Scaled(Weight):
    """FP8 or int8, with a scale for each block. The last blocks of an axis may be short."""

    scales: Stored
    block: tuple[int, int]

    def read(self) -> torch.Tensor:
        return self._decode(torch.float32)

    def read_for_packing(self) -> torch.Tensor:
        return self._decode(torch.bfloat16)

    @property
    def fp8_block(self) -> tuple[int, int] | None:
        sides = zip(self.block, self.shape[-2:], strict=True)
        fits = all(step >= side or step % fp8.BLOCK == 0 for step, side in sides)
        return self.block if fits and self.values.dtype == torch.float8_e4m3fn else None

    def fp8_rows(self, transposed: bool) -> tuple[torch.Tensor, torch.Tensor]:
        values, (height, width) = self.values.read(), self.block
        scales = self.scales.read().float().view(math.ceil(len(values) / height), -1)
        if transposed:
            values, scales, height, width = values.T, scales.T, width, height
        rows = torch.arange(values.shape[0], device="cpu") // height
        columns = torch.arange(0, values.shape[1], fp8.BLOCK, device="cpu") // width
        return values, scales[rows[:, None], columns]

    def _decode(self, dtype: torch.dtype) -> torch.Tensor:
        (*stack, rows, columns), (height, width) = self.shape, self.block
        scales = self.scales.read().float()
        scales = scales.view(*(stack if scales.dim() else ()), math.ceil(rows / height), -1)
        scales = scales.repeat_interleave(height, -2)[..., :rows, :].expand(*stack, rows, -1)
        result = torch.empty(self.shape, dtype=dtype, device="cpu")
        whole, step = columns // width, max(_CACHED_VALUES // columns, 1)
        pieces = (part.flatten(0, -2).split(step) for part in (self.values.read(), scales, result))
        for stored, row_scales, target in zip(*pieces, strict=True):
            values = _to_float(stored)
            values[:, : whole * width].unflatten(1, (whole, width)).mul_(
                row_scales[:, :whole, None]
            )
            values[:, whole * width :] *= row_scales[:, -1:]
            target.copy_(values)
        return result


def _to_float(values: torch.Tensor) -> torch.Tensor:
    if values.dtype != torch.float8_e4m3fn or (values.view(torch.uint8) & 0x7F).max() == 0x7F:
        return values.float()
    # Ten times torch's speed: but for NaN, e4m3's bits in float16's places give 1/256 of its value.
    bits = values.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(256)


@dataclasses.dataclass(frozen=True)
class Mxfp4(Weight):
    """Two e2m1 values a byte, and an e8m0 scale for each 32."""

    scales: Stored

    always_out_in: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.scales.shape[:-1], self.scales.shape[-1] * GROUP_SIZE)

    @property
    def scheme(self) -> Scheme:
        return MXFP4

    @property
    def encoding(self) -> str:
        return "MXFP4"

    def groups(self) -> tuple[torch.Tensor, ...]:
        return self.values.read().view(*self.shape[:-1], -1), halved_e8m0(self.scales.read())

    def read(self) -> torch.Tensor:
        return scaled_e2m1(*self.groups())


@dataclasses.dataclass(frozen=True)
class Nvfp4(Weight):
    """Two e2m1 values a byte, an e4m3 scale for each 16, and a second scale for each matrix."""

    scales: Stored
    second_scale: Stored
    # compressed-tensors stores the reciprocal of ModelOpt's.
    divides: bool

    always_out_in: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], self.values.shape[-1] * 2)

    @property
    def encoding(self) -> str:
        return "NVFP4"

    def read(self) -> torch.Tensor:
        scales = self.scales.read().float()
        second = self.second_scale.read().float().view(-1, 1, 1)
        combined = (scales / second if self.divides else scales * second).view(scales.shape)
        return scaled_e2m1(self.values.read(), combined / 2)


class _Decoder:
    """Groups the tensors of one checkpoint into weights, by their names and types."""

    def __init__(self, tensors: Mapping[str, Stored], settings: Mapping[str, Any]) -> None:
        self.left, self._settings = dict(tensors), settings
        groups = (settings.get("config_groups") or {}).values()
        self._schemes = [group.get("weights") or {} for group in groups if isinstance(group, dict)]
        blocks = [settings.get("weight_block_size")]
        blocks += [scheme.get("block_structure") for scheme in self._schemes]
        blocks += [[1, scheme["group_size"]] for scheme in self._schemes if _grouped(scheme)]
        self._blocks = [tuple(block) for block in blocks if isinstance(block, list)]

    def _companion(self, values: Stored, *names: str) -> Stored:
        for name in names:
            if name in self.left:
                return self.left.pop(name)
        raise values.error(f"is quantised, but {' or '.join(names)} is missing")

    def scaled(self, name: str, values: Stored) -> Weight:
        scales = self._companion(values, f"{name}_scale_inv", f"{name}_scale")
        zero_points = self.left.pop(f"{name}_zero_point", None)
        if zero_points is not None and zero_points.read().float().any():
            raise zero_points.error("is not zero; unpacked weights must be symmetric")
        if not scales.dtype.is_floating_point or len(values.shape) < 2:
            raise scales.error(f"is an unsupported scale of type {scales.dtype}")
        *stack, rows, columns = values.shape
        blocks = {(): (rows, columns), (*stack,): (rows, columns), (*stack, 1): (rows, columns)}
        blocks[(*stack, rows)] = (1, columns)
        # Only the configuration can tell the block size where the last block is short.
        for height, width in [(rows, columns), (1, columns), *(self._blocks or [(128, 128)])]:
            blocks[(*stack, math.ceil(rows / height), math.ceil(columns / width))] = (height, width)
        if scales.shape not in blocks:
            scales.expect(list(blocks)[-1])
        return Scaled(values, scales, blocks[scales.shape])

    def gpt_oss_mxfp4(self, name: str, values: Stored) -> Weight:
        return _mxfp4(values, self._companion(values, f"{name}_scales"))

    def packed(self, name: str, values: Stored) -> Weight:
        scales = self._companion(values, f"{name}_scale")
        if values.dtype == torch.uint8 and scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
            return _mxfp4(values, scales)
        if values.dtype == torch.uint8 and scales.dtype == torch.float8_e4m3fn:
            return _nvfp4(values, scales, self._companion(values, f"{name}_global_scale"), True)
        if values.dtype != torch.int32 or not scales.dtype.is_floating_point or not scales.shape:
            raise values.error(f"is {values.dtype} with {scales.dtype} scales: not supported")
        shape = self._companion(values, f"{name}_shape")
        shape.expect((2,))
        rows, columns = shape.read().tolist()
        widths = {math.ceil(columns * bits / 32): bits for bits in (8, 4)}
        if any(scheme.get("num_bits", 4) not in (4, 8) for scheme in self._schemes):
            raise values.error("may have a width other than 4 or 8 bits, which is not supported")
        values.expect(*((rows, words) for words in widths))
        bits = widths[values.shape[-1]]
        sizes = [scheme["group_size"] for scheme in self._schemes if _grouped(scheme)]
        scales.expect(
            *((rows, columns // size) for size in (*sizes, columns) if columns % size == 0)
        )
        zero_points = self.left.pop(f"{name}_zero_point", None)
        if self._schemes and not any(scheme.get("symmetric", True) for scheme in self._schemes):
            zero_points = zero_points or self._companion(values, f"{name}_zero_point")
        if zero_points is not None:
            zero_points.expect((math.ceil(rows * bits / 32), scales.shape[-1]))
        if (group_of_column := self.left.pop(f"{name}_g_idx", None)) is not None:
            group_of_column.expect((columns,))
        group = columns // scales.shape[-1]
        return PackedInt(values, scales, zero_points, group_of_column, rows, columns, bits, group)

    def modelopt_nvfp4(self, name: str, values: Stored) -> Weight:
        scales, second = (self._companion(values, f"{name}_scale{end}") for end in ("", "_2"))
        return _nvfp4(values, scales, second, False)

    def gptq_or_awq(self, name: str, values: Stored) -> Weight:
        settings, module = self._settings, name.removesuffix("weight")
        method, layout = _integer_layout(values, settings)
        scales, zeros = (self._companion(values, module + part) for part in ("scales", "qzeros"))
        for part in (values, zeros, scales):
            fits = part.dtype.is_floating_point if part is scales else part.dtype == torch.int32
            if not fits or len(part.shape) != 2 or not part.nbytes:
                raise part.error(f"is {part.dtype} {list(part.shape)}, which {method} never has")
        groups, rows = scales.shape
        bits = 32 * zeros.shape[1] // rows
        if bits not in ((4,) if method == "awq" else (4, 8)):
            raise values.error(f"has {bits} bits a weight, which is not supported for {method}")
        zeros.expect((groups, math.ceil(rows * bits / 32)))
        columns = values.shape[0] if method == "awq" else values.shape[0] * 32 // bits
        values.expect((columns, zeros.shape[1]) if method == "awq" else (values.shape[0], rows))
        # Only the configuration can tell the size of a group where the last one is short.
        group = settings.get("group_size")
        if not isinstance(group, int) or group < 1 or math.ceil(columns / group) != groups:
            if columns % groups:
                raise scales.error(f"has {groups} groups, which do not fit {columns} columns")
            group = columns // groups
        if (order := self.left.pop(f"{module}g_idx", None)) is not None:
            order.expect((columns,))
        fields = values, scales, zeros, order, rows, columns, bits, group
        if method == "awq":
            return Awq(*fields)
        return Gptq(*fields, int(layout == "gptq"), bool(settings.get("sym", True)))


def _integer_layout(values: Stored, settings: Mapping[str, Any]) -> tuple[str, str]:
    """GPTQ and AWQ name their tensors alike, and each has several layouts of the same shapes."""
    method = settings.get("quant_method")
    if method not in ("gptq", "awq"):
        raise values.error("is quantised, but config.json names neither gptq nor awq")
    known = ("gemm",) if method == "awq" else ("gptq", "gptq_v2")
    named = (settings.get(key) for key in ("checkpoint_format", "format", "version"))
    layout = next((name.lower() for name in named if isinstance(name, str)), known[0])
    if settings.get("is_marlin_format"):
        layout = "marlin"
    if layout not in known:
        raise values.error(f"is in {method}'s {layout!r} layout; supported is {' or '.join(known)}")
    return method, layout


def _nvfp4(values: Stored, scales: Stored, second: Stored, divides: bool) -> Weight:
    if scales.dtype != torch.float8_e4m3fn or len(values.shape) < 2:
        raise values.error(f"is {values.dtype} with {scales.dtype} scales, which is not NVFP4")
    *stack, rows, size = values.shape
    scales.expect((*stack, rows, 2 * size // _NVFP4_GROUP))
    second.expect((), (*stack,), (*stack, 1))
    return Nvfp4(values, scales, second, divides)


def _grouped(scheme: Mapping[str, Any]) -> bool:
    return (scheme.get("group_size") or 0) > 0


def _mxfp4(values: Stored, scales: Stored) -> Weight:
    if values.dtype != torch.uint8 or scales.dtype.itemsize != 1 or len(scales.shape) < 2:
        raise values.error(f"is {values.dtype} with {scales.dtype} scales, which is not MXFP4")
    flat = (*scales.shape[:-1], scales.shape[-1] * GROUP_SIZE // 2)
    if values.shape not in ((*scales.shape, GROUP_SIZE // 2), flat):
        raise scales.error(f"has shape {list(scales.shape)}, but scales {list(values.shape)} bytes")
    return Mxfp4(values, scales)


def decode(
    tensors: Mapping[str, Stored], settings: Mapping[str, Any], folder: Path
) -> dict[str, Weight]:
    """The weights, under the names they would have unquantised. `settings` is config.json's."""
    _check_method(tensors, settings, folder)
    decoder = _Decoder(tensors, settings)
    weights: dict[str, Weight] = {}
    for name, values in tensors.items():
        make: Callable[[str, Stored], Weight]
        if name.endswith(".weight_packed"):
            plain_name, make = name.removesuffix("_packed"), decoder.packed
        elif name.endswith(".qweight"):
            plain_name, make = name.removesuffix("qweight") + "weight", decoder.gptq_or_awq
        elif values.dtype == torch.uint8 and f"{name}_scale_2" in tensors:
            plain_name, make = name, decoder.modelopt_nvfp4
        elif name.endswith("_proj_blocks"):
            plain_name, make = name.removesuffix("_blocks"), decoder.gpt_oss_mxfp4
        elif values.dtype in _EIGHT_BIT and not name.endswith(("_scale", "_zero_point")):
            plain_name, make = name, decoder.scaled
        else:
            continue
        weights[plain_name] = make(plain_name, decoder.left.pop(name))
    # ModelOpt may keep its settings in a file of its own.
    is_quantised = bool(settings or weights)
    for name, values in decoder.left.items():
        if name in weights:
            raise values.error("is stored twice, both plain and quantised")
        if name.endswith(_SCALE_SUFFIXES):
            raise values.error("is the scale of a weight that is missing or in an unknown format")
        if not (is_quantised and name.endswith(_ACTIVATION_SUFFIXES)):
            weights[name] = Weight(values)
    return weights


def _check_method(tensors: Mapping[str, Stored], settings: Mapping[str, Any], folder: Path) -> None:
    method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else None)
    if settings and method not in _METHODS:
        problem = f"is quantised with {method!r}; supported are {', '.join(_METHODS)}"
    elif settings.get("transform_config"):
        problem = "is stored under a transform_config, which is not supported"
    else:
        return
    experts = [tensor for name, tensor in tensors.items() if "expert" in name]
    packed = [tensor for tensor in experts if not tensor.dtype.is_floating_point]
    if example := next(iter(packed + experts), None):
        raise example.error(problem)
    raise CheckpointError(f"{folder} {problem}")
