"""The module that stands in for a transformers model's experts."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from moekit.kernels.base.torch import modes, ops
from moekit.kernels.checkpoints import Layer
from moekit.kernels.cpu_moe import CpuPool
from moekit.kernels.gpu_experts import GpuExperts
from moekit.kernels.models import _expanded
from moekit.kernels.models.offload import CpuLayer, Offload

_TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_NO_ADAPTERS = (
    "packed experts have no parameters for an adapter to change: give the adapter as "
    'load_model(adapter=...), or use from_pretrained(..., experts_implementation="moekit")'
)


class PackedExperts(torch.nn.Module):
    """Experts packed in CPU memory, but for `gpu_experts`, which are on the device.

    Those are `gpu_layer` if they are quantised, and otherwise buffers.
    """

    slots: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor
    gate_up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None

    def __init__(
        self,
        layer: Layer,
        gpu_experts: Sequence[int],
        format: str | None,
        pool: CpuPool | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        super().__init__()
        # The parameters of the module that this one stands in for, on the meta device.
        self.replaced: dict[str, torch.nn.Parameter] = {}
        self.num_experts = layer.geometry.num_experts
        self.activation = layer.geometry.gating.activation
        self.gpu_experts = gpu_experts = tuple(sorted(gpu_experts))
        rest = sorted(set(range(self.num_experts)) - set(gpu_experts))
        self.cpu_layer = layer.pack(rest, format, pool) if rest else None

        # Row 0 maps an id to the CPU's slot and row 1 to the GPU's. -1 and E index the last column.
        slots = torch.full((2, self.num_experts + 1), -1, dtype=torch.int32, device="cpu")
        holds_all = self.cpu_layer is not None and self.cpu_layer.num_experts == self.num_experts
        slots[0, rest] = slots.new_tensor(rest if holds_all else range(len(rest)))
        slots[1, list(gpu_experts)] = slots.new_tensor(range(len(gpu_experts)))
        self.register_buffer("slots", slots.to(device), persistent=False)
        self._on_cpu = CpuLayer(self.cpu_layer, slots[0, :-1].tolist()) if self.cpu_layer else None
        # `join_layers` gives a model's layers one between them.
        self.offload, self._index = Offload([self._on_cpu]) if self._on_cpu else None, 0
        self.gpu_layer: GpuExperts | None = None
        tensors: Sequence[Any] = ()
        if gpu_experts and layer.gpu_format(format):
            self.gpu_layer = layer.pack_for_gpu(gpu_experts, format, pool, device)
        elif gpu_experts:
            triples, biases = layer.read(gpu_experts), layer.read_biases(gpu_experts)
            tensors = _expanded.stack(triples, len(gpu_experts), biases, dtype, device)
        for name, tensor in itertools.zip_longest(_expanded.TENSORS, tensors):
            self.register_buffer(name, tensor, persistent=False)
        # A number, because a CPU tensor among a graph's inputs would rule out CUDA graphs.
        self._handle = int(ops.new_handle(self))

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """peft looks for its targets here, and would pass over experts that it does not find."""
        if not recurse:
            for name, parameter in self.replaced.items():
                yield f"{prefix}.{name}" if prefix else name, parameter

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("replaced", ()):
            raise AttributeError(f"{name}: {_NO_ADAPTERS}")
        return super().__getattr__(name)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        # peft loads with strict=False, and does not look at what was left over.
        if adapted := [name for name in state if name.startswith(prefix) and ".lora_" in name]:
            raise ValueError(f"{adapted[0]}: {_NO_ADAPTERS}")
        super()._load_from_state_dict(state, prefix, *others)

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        """Quantised GPU experts follow the model to another device, but never change type."""
        super()._apply(*arguments, **options)
        if self.gpu_layer and self.slots.device != self.gpu_layer.device and not self.slots.is_meta:
            self.gpu_layer = self.gpu_layer.to(self.slots.device)
        if self.offload:
            self.offload.leave_all_but(self.slots.device)
        return self

    @property
    def gpu_format(self) -> str | None:
        """The format of the GPU's experts, or their type if they are not quantised."""
        if self.gpu_layer:
            return self.gpu_layer.format
        return _TYPE_NAMES.get(self.down.dtype, str(self.down.dtype)) if self.gpu_experts else None

    @property
    def format(self) -> str:
        """That of the CPU's experts, or of the GPU's if the CPU has none."""
        return self.cpu_layer.format if self.cpu_layer else str(self.gpu_format)

    def extra_repr(self) -> str:
        on_gpu = len(self.gpu_experts)
        cpu_format = f" as {self.cpu_layer.format}" if self.cpu_layer else ""
        gpu_format = f" as {self.gpu_format}" if on_gpu else ""
        return (
            f"{self.num_experts - on_gpu} on the CPU{cpu_format}, {on_gpu} on the GPU{gpu_format}"
        )

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if self.cpu_layer is None:
            return self._on_gpu(x, ids, weights)
        # The op lets a tracer see the call, and makes backward fail rather than skip the
        # experts. It costs too much host time to go through otherwise.
        if modes.needs_dispatcher(x, weights) or x.requires_grad or weights.requires_grad:
            return torch.ops.moekit.packed_experts(self._handle, x, ids, weights)
        return self._run(x, ids, weights)

    def _run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        assert self.cpu_layer is not None and self.offload is not None
        if x.is_cpu and not self.gpu_experts:
            return self.cpu_layer(x, ids, weights)
        shape, top_k = x.shape, ids.shape[-1]
        x, ids = x.reshape(-1, shape[-1]), ids.reshape(-1, top_k)
        weights = weights.reshape(-1, top_k)

        def on_gpu() -> torch.Tensor:
            return self._on_gpu(x, self.slots[1][ids], weights)

        if x.is_cpu:  # The model was moved off its GPU.
            return (self.cpu_layer(x, self.slots[0][ids], weights) + on_gpu()).view(shape)
        meanwhile = on_gpu if self.gpu_experts else lambda: None
        return self.offload.run(self._index, x, ids, weights, meanwhile).view(shape)

    def _on_gpu(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if self.gpu_layer is None:
            tensors = self.gate_up, self.down, self.gate_up_bias, self.down_bias
            return _expanded.run(tensors, self.activation, x, ids, weights)
        if torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad):
            return _expanded.WithGradient.apply(self.gpu_layer, x, ids, weights)
        return self.gpu_layer(x, ids, weights)


def join_layers(model: torch.nn.Module, stream_experts: float | str, dtype: torch.dtype) -> None:
    """Lets a model's layers share one thread and their buffers, and know which comes next."""
    modules = [m for m in model.modules() if isinstance(m, PackedExperts) and m._on_cpu]
    offload = Offload([m._on_cpu for m in modules if m._on_cpu], stream_experts)
    for index, module in enumerate(modules):
        module.offload, module._index = offload, index
    if modules and modules[0].slots.is_cuda:
        offload.prepare(modules[0].slots.new_empty(0, dtype=dtype))


ops.define(
    "packed_experts(SymInt module, Tensor x, Tensor ids, Tensor weights) -> Tensor",
    lambda module, x, ids, weights: module._run(x.detach(), ids, weights.detach()),
    lambda x, ids, weights: x.new_empty(x.shape),
    "experts packed on the CPU have no gradients: to train, load the model with "
    'from_pretrained(..., experts_implementation="moekit")',
)
