"""One rank's share of an expert-parallel layer, and the checks that it stays that rank's own."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moekit.kernels.base.torch import modes
from moekit.kernels.base.torch.checks import check_device, check_shape, check_tensor
from moekit.kernels.collectives._token_exchange import NO_FORWARD_MODE
from moekit.kernels.formats import UNGATED, find_activation


class Weights(nn.Module):
    """Serves `moe_experts`. Plain tensors become buffers, through which gradients still flow."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def __init__(self, tensors: Sequence[Any], activation: str, ranks: list[int]) -> None:
        from moekit.kernels.gpu_moe import moe_experts

        super().__init__()
        if len(tensors) not in (2, 4) or not all(
            isinstance(tensor, Tensor) and tensor.dim() == 3 for tensor in tensors[:2]
        ):
            raise TypeError(
                "local_experts must be (gate_up [E,2I,H], down [E,H,I]), optionally followed by"
                " both biases"
            )
        self._ranks = ranks
        experts, hidden, width = tensors[1].shape
        rows = width if activation == UNGATED else 2 * width
        shapes = {
            "gate_up": (experts, rows, hidden),
            "down": (experts, hidden, width),
            "gate_up_bias": (experts, rows),
            "down_bias": (experts, hidden),
        }
        for name, tensor in itertools.zip_longest(shapes, tensors):
            if tensor is not None and experts:
                check_tensor(name, tensor)
                check_shape(name, tensor, shapes[name])
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(name, tensor)
            else:
                self.register_buffer(name, tensor)
        self.num_experts, self.hidden_size = experts, hidden
        self.activation = activation
        self._moe_experts = moe_experts

    def __setattr__(self, name: str, value: Any) -> None:
        """`fully_shard` sets a DTensor here, and would gather other ranks' experts into it."""
        mesh = getattr(value, "device_mesh", None)
        if mesh is not None and _overlap(mesh.mesh.flatten().tolist(), self._ranks):
            raise ValueError(
                f"{name} would be sharded over ranks that hold different experts; pass"
                " ignored_params=set(layer.parameters()) to fully_shard"
            )
        super().__setattr__(name, value)

    def check(self, x: Tensor) -> None:
        """What `moe_experts` would refuse only after the other ranks had begun to wait for it."""
        tensors = named_tensors(self)
        # FSDP casts and moves sharded weights when it gathers them.
        if not self.num_experts or hasattr(self.down, "device_mesh"):
            return
        modes.refuse_tangents(NO_FORWARD_MODE, *tensors.values())
        for name, tensor in tensors.items():
            check_device(name, tensor, x.device)
        dtypes = x.dtype, self.gate_up.dtype, self.down.dtype
        if len(set(dtypes)) > 1 and not torch.is_autocast_enabled(x.device.type):
            raise TypeError(f"outside autocast, x, gate_up and down must have one dtype: {dtypes}")

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        biases = {"gate_up_bias": self.gate_up_bias, "down_bias": self.down_bias}
        options: dict[str, Any] = {"activation": self.activation, **biases}
        return self._moe_experts(x, self.gate_up, self.down, ids, weights, **options)


def as_experts(experts: Any, activation: str | None, ranks: list[int]) -> Any:
    if activation is not None:
        find_activation(activation)
    if isinstance(experts, tuple | list):
        return Weights(experts, activation or "silu", ranks)
    if activation is not None and experts is not None:
        raise ValueError("activation applies only to experts that are given as tensors")
    count = getattr(experts, "num_experts", None)
    if experts is None or (callable(experts) and type(count) is int and count >= 0):
        return experts
    raise TypeError(
        "local_experts must be a CpuExperts, (gate_up, down), a callable with num_experts, or None;"
        f" got {type(experts).__name__}"
    )


def _is_a(experts: object, package: str, name: str) -> bool:
    # Whoever made one has imported the package, and other users need not.
    module = sys.modules.get(f"moekit.kernels.{package}")
    return module is not None and isinstance(experts, getattr(module, name))


def is_cpu_experts(experts: object) -> bool:
    return _is_a(experts, "cpu_moe", "CpuExperts")


def is_inference_only(experts: object) -> bool:
    return is_cpu_experts(experts) or _is_a(experts, "gpu_experts", "GpuExperts")


def activation_of(experts: Any) -> str | None:
    """None if the rank has no experts, or if they do not say."""
    name = getattr(experts, "activation", None)
    return name if isinstance(name, str) and experts.num_experts else None


def named_tensors(experts: object) -> dict[str, Tensor]:
    if not isinstance(experts, nn.Module):
        return {}
    return dict(itertools.chain(experts.named_parameters(), experts.named_buffers()))


def check_not_replicated(experts: object, ddp: DistributedDataParallel, ranks: list[int]) -> None:
    """DDP copies its first rank's weights to the others, and averages their gradients."""
    if not _overlap(dist.get_process_group_ranks(ddp.process_group), ranks):
        return
    own = {id(tensor) for tensor in named_tensors(experts).values()}
    buffers = ddp.module.named_buffers() if ddp.broadcast_buffers else ()
    for name, tensor in itertools.chain(ddp.module.named_parameters(), buffers):
        if id(tensor) in own and name not in ddp.parameters_to_ignore:
            raise ValueError(
                f"DDP replicates {name} over ranks that hold different experts; list it in"
                " DistributedDataParallel._set_params_and_buffers_to_ignore_for_model"
            )


def _overlap(first: list[int], second: list[int]) -> bool:
    """Whether two groups share more than this rank."""
    return len(set(first) & set(second)) > 1
