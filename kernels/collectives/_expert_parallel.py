"""An expert layer whose experts are spread over the ranks of a process group."""

import functools
import itertools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moekit.kernels.collectives import _handshake
from moekit.kernels.collectives._link import Link
from moekit.kernels.collectives._token_exchange import Combine, Dispatch, Route
from moekit.kernels.collectives.wire_formats import DENSE_TYPES, find_format

# What a rank tells the others about gradients.
_GRAD_MODE, _INPUTS_NEED_GRAD, _EXPERTS_NEED_GRAD = 1, 2, 4
_INFERENCE_ONLY = 1


class _Weights(nn.Module):
    """Serves `moe_experts`. Plain tensors become buffers, through which gradients still flow."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def __init__(self, tensors: Sequence[Tensor | None], activation: str) -> None:
        from moekit.kernels.gpu_moe import moe_experts

        super().__init__()
        if len(tensors) not in (2, 4) or not all(
            isinstance(tensor, Tensor) and tensor.dim() == 3 for tensor in tensors[:2]
        ):
            raise TypeError(
                "local_experts must be (gate_up [E,2I,H], down [E,H,I]), optionally followed by"
                " both biases"
            )
        names = "gate_up", "down", "gate_up_bias", "down_bias"
        for name, tensor in itertools.zip_longest(names, tensors):
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(name, tensor)
            else:
                self.register_buffer(name, tensor)
        self.num_experts, self.hidden_size = self.down.shape[:2]
        self.activation = activation
        self._moe_experts = moe_experts

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        biases = {"gate_up_bias": self.gate_up_bias, "down_bias": self.down_bias}
        options: dict[str, Any] = {"activation": self.activation, **biases}
        return self._moe_experts(x, self.gate_up, self.down, ids, weights, **options)


def _is_cpu_experts(experts: object) -> bool:
    # Whoever made one has imported the package, and other users need not.
    package = sys.modules.get("moekit.kernels.cpu_moe")
    return package is not None and isinstance(experts, package.CpuExperts)


class ExpertParallelMoE(nn.Module):
    """Each rank holds a run of experts, in rank order, and brings its own tokens.

    Every rank of the group must build the layer, call it and run its backward pass together.

    Args:
        local_experts: this rank's share, of any size: a `CpuExperts`; the tensors
            `(gate_up, down)` or `(gate_up, down, gate_up_bias, down_bias)` for `moe_experts`; any
            callable `(x, expert_ids, routing_weights)` with a `num_experts`; or None.
        num_experts: the number on all ranks together.
        format: quantises the payloads, as in `compressed_all_reduce`.
        quantize_combine: False sends what comes back from the experts unquantised.
        activation: for experts that are given as tensors.
        timeout: seconds to wait for a peer. None leaves it to the group's own time-out.
    """

    def __init__(
        self,
        local_experts: Any,
        num_experts: int,
        group: dist.ProcessGroup | None = None,
        *,
        format: str | None = None,
        quantize_combine: bool = True,
        activation: str | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__()
        self._link = link = Link(group, timeout)
        with _handshake.shared_refusal(link, None):
            self._dispatch_format = None if format is None else find_format(format)
            self._combine_format = self._dispatch_format if quantize_combine else None
            self.local_experts = _as_experts(local_experts, activation)
        held = 0 if self.local_experts is None else self.local_experts.num_experts
        self._name = f"ExpertParallelMoE({num_experts} experts, {format}, {quantize_combine=})"
        flags = _INFERENCE_ONLY * _is_cpu_experts(local_experts)
        headers = _handshake.agree(link, self._name, None, [held] * link.size, flags)
        shares = [header.number for header in headers]
        if sum(shares) != num_experts or num_experts < 1:
            raise ValueError(f"num_experts is {num_experts}, but the ranks hold {shares}")
        self.num_experts = num_experts
        self._bounds = [0, *itertools.accumulate(shares)]
        self._tables_on: dict[torch.device, tuple[Tensor, Tensor]] = {}
        self._inference_only = any(header.flags for header in headers)

    @property
    def local_range(self) -> range:
        """The ids of this rank's experts."""
        return range(*self._bounds[self._link.rank : self._link.rank + 2])

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, local_range={self.local_range}"

    def forward(self, x: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
        """`x` is [..., H], ids and weights are [..., K]. The ranks may differ in tokens only."""
        run = self._forward
        # Arriving rows are counted on the host, so there is no graph to trace. As a decorator,
        # this would make everyone import the compiler.
        if torch.compiler.is_compiling():
            run = torch.compiler.disable(run)
        return run(x, expert_ids, routing_weights)

    def _forward(self, x: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
        with _handshake.shared_refusal(self._link, x):
            self._check(x, expert_ids, routing_weights)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._inference_only):
            top_k = expert_ids.shape[-1]
            rows = x.reshape(-1, x.shape[-1])
            ids, weights = expert_ids.reshape(-1, top_k), routing_weights.reshape(-1, top_k)
            return self._run(rows, ids, weights.float()).view(x.shape)

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        owner_of, slot_of = self._tables(x.device)
        if not x.is_cpu:
            ids = ids.clamp(-1, self.num_experts)  # Refusing a bad id would cost a sync.
        call = f"{self._name} on {_handshake.describe(x, ('T', x.shape[1]))}, K={ids.shape[1]}"
        route = Route(self._link, call, owner_of[ids], self._dispatch_format, self._combine_format)
        flags = self._grad_flags(x, weights)
        arrivals = route.dispatch(x.detach(), ids.int(), weights.detach(), flags)
        needs = _needs_of_all(arrivals.flags)
        anchor = torch.empty(0, requires_grad=True) if needs else None
        arrived, slots, arrived_weights = arrivals.x, slot_of[arrivals.ids], arrivals.weights
        if needs & _INPUTS_NEED_GRAD:
            arrived, arrived_weights = Dispatch.apply(route, arrivals, x, weights, anchor)
        outputs = self._run_experts(arrived, slots, arrived_weights.masked_fill(slots < 0, 0))
        y: Tensor = (
            Combine.apply(route, outputs, arrived, anchor) if needs else route.combine(outputs)
        )
        return y

    def _run_experts(self, x: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        if not self.local_range:
            return torch.empty_like(x)
        outputs: Tensor = self.local_experts(x, slots, weights)
        if outputs.shape != x.shape:
            raise ValueError(f"local_experts returned {list(outputs.shape)} for {list(x.shape)}")
        return outputs.to(x.dtype)

    def _tables(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """By id: its rank, and its slot here or -1. The last entry serves the ids -1 and E."""
        if device not in self._tables_on:
            ids, local = torch.arange(self.num_experts + 1, device="cpu"), self.local_range
            owners = torch.bucketize(ids, ids.new_tensor(self._bounds[1:]), right=True)
            slots = torch.where(owners == self._link.rank, ids - local.start, -1)
            self._tables_on[device] = owners.to(device), slots.to(device)
        return self._tables_on[device]

    def _grad_flags(self, x: Tensor, weights: Tensor) -> int:
        if not torch.is_grad_enabled():
            return 0
        experts = self.local_experts
        # A plain callable may close over weights that need gradients.
        trainable = experts is not None
        if isinstance(experts, nn.Module):
            tensors = itertools.chain(experts.parameters(), experts.buffers())
            trainable = any(tensor.requires_grad for tensor in tensors)
        inputs = x.requires_grad or weights.requires_grad
        return _GRAD_MODE | _INPUTS_NEED_GRAD * inputs | _EXPERTS_NEED_GRAD * trainable

    def _check(self, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        for name, tensor in (("x", x), ("expert_ids", ids), ("routing_weights", weights)):
            self._link.check_tensor(name, tensor)
            if tensor.device != x.device:
                raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}")
            if tensor.dim() == 0 or tensor.shape[-1] == 0:
                raise ValueError(f"{name} needs a last axis, got shape {list(tensor.shape)}")
        if x.dtype not in DENSE_TYPES:
            raise TypeError(f"x must be bfloat16, float16 or float32, got {x.dtype}")
        if ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"expert_ids must be int32 or int64, got {ids.dtype}")
        if not weights.is_floating_point():
            raise TypeError(f"routing_weights must be floats, got {weights.dtype}")
        if ids.shape != weights.shape or ids.shape[:-1] != x.shape[:-1]:
            raise ValueError(
                f"x {list(x.shape)}, expert_ids {list(ids.shape)} and routing_weights"
                f" {list(weights.shape)} must be [..., H], [..., K] and [..., K]"
            )
        hidden = getattr(self.local_experts, "hidden_size", x.shape[-1])
        if x.shape[-1] != hidden:
            raise ValueError(f"x has rows of {x.shape[-1]}, but the experts take {hidden}")
        if x.is_cpu and ids.numel():
            lowest, highest = map(int, ids.aminmax())
            if lowest < -1 or highest > self.num_experts:
                bad = lowest if lowest < -1 else highest
                raise ValueError(f"expert_ids must be from -1 to {self.num_experts}, got {bad}")


def _as_experts(experts: Any, activation: str | None) -> Any:
    if isinstance(experts, tuple | list):
        return _Weights(experts, activation or "silu")
    if activation is not None and experts is not None:
        raise ValueError("activation applies only to experts that are given as tensors")
    if experts is None or (
        callable(experts) and type(getattr(experts, "num_experts", None)) is int
    ):
        return experts
    raise TypeError(
        "local_experts must be a CpuExperts, (gate_up, down), a callable with num_experts, or None;"
        f" got {type(experts).__name__}"
    )


def _needs_of_all(flags: list[int]) -> int:
    """If one rank needs a gradient, all must take part in computing it."""
    needs = functools.reduce(operator.or_, flags) & ~_GRAD_MODE
    disabled = [rank for rank, flag in enumerate(flags) if not flag & _GRAD_MODE]
    if needs and disabled:
        raise ValueError(f"the ranks disagree: some need gradients, but {disabled} disabled them")
    return needs
