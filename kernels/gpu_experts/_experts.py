"""The public expert layer."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from moekit.kernels.base.torch import modes, ops
from moekit.kernels.base.torch.checks import (
    check_choice,
    check_device,
    check_integer,
    check_shape,
    check_tensor,
    checked_device,
)
from moekit.kernels.cpu_moe import CpuExperts, CpuPool, Spec, layer_file, sources
from moekit.kernels.formats import FP8, WEIGHT_FORMATS, layer_formats
from moekit.kernels.gpu_experts import _backends, _call, _packing, _spec

DEFAULT_MAX_LEN = 8192
Device = torch.device | str | int


def _check_options(max_len: int, backend: str | None) -> None:
    check_integer("max_len", max_len, 1)
    if backend is not None:
        check_choice("backend", backend, _backends.BACKENDS)


def _check_format(format: Any) -> None:
    for each in layer_formats(format) if isinstance(format, str) else [format]:
        check_choice("format", each, [FP8, *WEIGHT_FORMATS])
        if each == FP8 and format != FP8:
            raise ValueError(f"fp8 cannot share a layer with another format, got {format!r}")


class GpuExperts:
    """A layer of quantised experts on a GPU. Make one with from_weights, from_experts or load."""

    def __init__(
        self, spec: Spec, tensors: Mapping[str, Tensor], max_len: int, backend: str | None
    ) -> None:
        self._spec, self._tensors = spec, tensors
        self._max_len, self._backend = int(max_len), backend
        self._description = json.dumps(dataclasses.asdict(spec))
        self._weights = _spec.as_weights(spec, tensors)
        self._device = self._weights.device
        # torch.compile's CUDA graphs copy every input at each replay, unless it is a parameter.
        self._op_tensors = [
            torch.nn.Parameter(tensors[name], False) if name in tensors else None
            for name in _call.OP_TENSORS
        ]

    @classmethod
    def from_weights(
        cls, gate: Tensor | None, up: Tensor, down: Tensor, format: str = FP8, **options: Any
    ) -> Self:
        """Packs `gate` and `up` of shape [E,I,H] and `down` of shape [E,H,I], from any device.

        `gate` is None for "relu2". The options are those of `from_experts`, but `device` is by
        default the weights' own, if that is a GPU.
        """
        triples = sources.unstack(gate, up, down, options.get("activation"), check_tensor)
        options.setdefault("device", up.device if up.is_cuda else "cuda")
        return cls.from_experts(triples, len(up), format, **options)

    @classmethod
    def from_experts(
        cls,
        triples: Iterable[Sequence[Any]],
        num_experts: int,
        format: str = FP8,
        *,
        device: Device = "cuda",
        activation: str = "silu",
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        expert_map: Iterable[int] | None = None,
        max_len: int = DEFAULT_MAX_LEN,
        backend: str | None = None,
        pool: CpuPool | None = None,
    ) -> Self:
        """Packs each `(gate, up, down)` as it arrives, and keeps no reference to it.

        Args:
            format: "fp8", for float tensors or `Fp8Blocks`, or any format of `CpuExperts`.
            device: A CUDA device. On "cpu" the layer is right, but slow.
            activation, gate_bias, up_bias, down_bias, expert_map: As for `CpuExperts`.
            max_len: Tokens run in chunks of at most this many, which bounds scratch memory.
            backend: "hopper", "cuda" or "triton". By default the first that can run a call.
            pool: The threads that pack every format but fp8.
        """
        _check_options(max_len, backend)
        _check_format(format)
        device = checked_device(device)
        given = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
        biases = {name: _packing.on_cpu(bias) for name, bias in given.items()}
        if format == FP8:
            packed = _packing.pack_fp8(triples, num_experts, activation, biases, expert_map, device)
            return cls(*packed, max_len, backend)
        layer = CpuExperts.from_experts(
            *(map(_packing.on_cpu, triples), num_experts, format),
            pool=pool,
            activation=activation,
            expert_map=expert_map,
            **biases,
        )
        return cls.from_cpu(layer, device=device, max_len=max_len, backend=backend)

    @classmethod
    def from_cpu(
        cls,
        layer: CpuExperts,
        *,
        device: Device = "cuda",
        max_len: int = DEFAULT_MAX_LEN,
        backend: str | None = None,
    ) -> Self:
        """Copies a layer's packed bytes, which the GPU runs as they are."""
        _check_options(max_len, backend)
        if not isinstance(layer, CpuExperts):
            raise TypeError(f"layer must be a CpuExperts, got {type(layer).__name__}")
        tensors = _packing.copy_packed(layer, checked_device(device))
        return cls(layer.spec, tensors, max_len, backend)

    @classmethod
    def from_buffers(
        cls,
        layer: CpuExperts,
        gate_up: Tensor,
        down: Tensor,
        *,
        experts: Iterable[int] | None = None,
        max_len: int = DEFAULT_MAX_LEN,
        backend: str | None = None,
    ) -> Self:
        """Runs on the caller's buffers, and reads whatever they hold when a call runs.

        Each is uint8 `[slots, bytes]`, for rows of `layer.memory()`. `experts` gives the expert of
        `layer` in each slot, by default all in order. Only their biases are copied.
        """
        _check_options(max_len, backend)
        if not isinstance(layer, CpuExperts):
            raise TypeError(f"layer must be a CpuExperts, got {type(layer).__name__}")
        by_slot = sources.by_slot(experts, layer.num_experts, "experts")
        spec = dataclasses.replace(layer.spec, num_experts=len(by_slot))
        buffers = {"gate_up": gate_up, "down": down}
        for name, (dtype, shape) in spec.tensors.items():
            check_tensor(name, buffers[name], [dtype])
            check_shape(name, buffers[name], (len(by_slot), *shape))
            check_device(name, buffers[name], gate_up.device)
            if not buffers[name].is_contiguous() or buffers[name].data_ptr() % _call.ALIGNMENT:
                raise ValueError(f"{name} must be contiguous, and aligned to 16 bytes")
        biases = {name: bias[by_slot] for name, bias in layer.biases.items()}
        joined = _spec.join_biases(spec, biases, checked_device(gate_up.device))
        return cls(spec, buffers | joined, max_len, backend)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: Device = "cuda",
        expert_map: Iterable[int] | None = None,
        max_len: int = DEFAULT_MAX_LEN,
        backend: str | None = None,
        verify: bool = True,
    ) -> Self:
        """Opens what `GpuExperts.save` or `CpuExperts.save` wrote.

        `expert_map` gives the file's expert for each slot. `verify` raises ValueError if the file
        does not match its checksums.
        """
        _check_options(max_len, backend)
        device = checked_device(device)
        spec, stored = layer_file.read(Path(path), verify, _spec.make_spec)
        by_slot = sources.by_slot(expert_map, spec.num_experts)
        spec = dataclasses.replace(spec, num_experts=len(by_slot))
        tensors = _spec.allocate(spec, device)
        for name, target in tensors.items():
            for slot, expert in enumerate(by_slot):
                target[slot].copy_(stored[name][expert])
        biases = {name: stored[name][by_slot] for name in spec.bias_sizes if name in stored}
        return cls(spec, tensors | _spec.join_biases(spec, biases, device), max_len, backend)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file, atomically. `CpuExperts.load` opens all formats but fp8."""
        layer_file.write(
            Path(path),
            self._spec,
            lambda name, expert: self._tensors[name][expert].cpu(),
            self.biases,
        )

    def __call__(
        self,
        x: Tensor,
        expert_ids: Tensor,
        routing_weights: Tensor,
        *,
        out: Tensor | None = None,
        accumulate: bool = False,
    ) -> Tensor:
        """Returns the weighted sum of each token's experts. Ids outside 0 to E-1 are skipped."""
        inputs = x, expert_ids, routing_weights
        _call.check(self._spec.hidden_size, self._device, *inputs, out, accumulate)
        y: Tensor
        if modes.needs_dispatcher(*inputs, out):
            y = torch.ops.moekit.gpu_experts(
                *inputs, self._op_tensors, self._description, self._backend, self._max_len
            )
        elif torch.is_grad_enabled() and (x.requires_grad or routing_weights.requires_grad):
            with torch.no_grad():
                y = _call.run(self._weights, self._backend, self._max_len, *inputs)
            y = ops.forbid_gradient(_call.NO_GRADIENT, y, x, routing_weights)
        else:
            target = None if out is None or accumulate or out.requires_grad else out
            y = _call.run(self._weights, self._backend, self._max_len, *inputs, target)
            if y is out:
                torch.autograd.graph.increment_version(out)
        if out is None or y is out:
            return y
        return out.add_(y) if accumulate else out.copy_(y)

    def dequantize(self, expert: int) -> tuple[Any, Tensor, Tensor]:
        """The gate (or None), up and down that a slot holds, in float32 on the layer's device."""
        expert = check_integer("expert", expert, 0, self.num_experts - 1)
        parts = _packing.dequantize(self._weights, expert)
        return parts[0] if len(parts) == 3 else None, parts[-2], parts[-1]

    def to(self, device: Device) -> Self:
        """A layer on `device`, which shares this one's memory if that is already there."""
        device = checked_device(device)
        with torch.inference_mode(False):
            tensors = {name: tensor.to(device) for name, tensor in self._tensors.items()}
        return type(self)(self._spec, tensors, self._max_len, self._backend)

    def with_backend(self, backend: str | None) -> Self:
        """A layer on the same memory that runs only on `backend`, or on any if that is None."""
        _check_options(self._max_len, backend)
        return type(self)(self._spec, self._tensors, self._max_len, backend)

    @property
    def format(self) -> str:
        return self._spec.format

    @property
    def activation(self) -> str:
        return self._spec.activation

    @property
    def num_experts(self) -> int:
        return self._spec.num_experts

    @property
    def hidden_size(self) -> int:
        return self._spec.hidden_size

    @property
    def intermediate_size(self) -> int:
        return self._spec.intermediate_size

    @property
    def biases(self) -> Mapping[str, Tensor]:
        """Copies on the CPU, under the names of `from_experts`: float32, by slot."""
        return _spec.split_biases(self._spec, self._tensors)

    @property
    def max_len(self) -> int:
        return self._max_len

    @property
    def backend(self) -> str | None:
        return self._backend

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def nbytes(self) -> int:
        """The size of the packed weights and biases."""
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy would otherwise give the op's parameters a second copy of the weights."""
        return type(self), (self._spec, self._tensors, self._max_len, self._backend)

    def __repr__(self) -> str:
        names = "num_experts", "hidden_size", "intermediate_size", "format", "device"
        return f"GpuExperts({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"
