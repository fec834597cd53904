"""An expert layer whose experts are spread over the ranks of a process group."""

import collections
import functools
import itertools
import operator
import weakref
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moekit.kernels.base.torch import modes, ops
from moekit.kernels.base.torch.checks import check_integer
from moekit.kernels.collectives import _handshake, _local_experts
from moekit.kernels.collectives._link import Link
from moekit.kernels.collectives._token_exchange import NO_FORWARD_MODE, Combine, Dispatch, Route
from moekit.kernels.collectives.wire_formats import DENSE_TYPES, find_format
from moekit.kernels.formats import ACTIVATIONS, UNGATED, find_activation

# What a rank tells the others in a call, in the low bits of its flags.
_GRAD_MODE, _INPUTS_NEED_GRAD, _EXPERTS_NEED_GRAD = 1, 2, 4
# And when a layer is built. The bits above this one hold an `_activation_code`.
_INFERENCE_ONLY = 1
_ACTIVATIONS = (None, *ACTIVATIONS, UNGATED)
# Above both is the number of the call or of the layer. All ranks adopt rank 0's.
_NUMBER = 1 << 16
_LAYERS_BUILT: collections.Counter[str] = collections.Counter()

_NO_GRADIENT = (
    "ExpertParallelMoE over CpuExperts or GpuExperts has no gradient; give it the weights as"
    " tensors"
)


class ExpertParallelMoE(nn.Module):
    """Each rank holds a run of experts, in rank order, and brings its own tokens.

    Every rank of the group must build the layer, call it and run its backward pass together.

    Args:
        local_experts: this rank's share, of any size: a `CpuExperts` or `GpuExperts`; the tensors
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
        self._ranks = dist.get_process_group_ranks(link.group)
        with _handshake.shared_refusal(link, None):
            self.num_experts = check_integer("num_experts", num_experts, 1)
            self._dispatch_format = None if format is None else find_format(format)
            self._combine_format = self._dispatch_format if quantize_combine else None
            self.local_experts = _local_experts.as_experts(local_experts, activation, self._ranks)
        self._agree(
            f"ExpertParallelMoE({self.num_experts} experts, {format},"
            f" quantize_combine={bool(quantize_combine)})"
        )
        self._tables_on: dict[torch.device, tuple[Tensor, Tensor]] = {}
        self._checked_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._calls = 0

    def _agree(self, name: str) -> None:
        """Compares the ranks' settings, and learns what each holds."""
        link, experts = self._link, self.local_experts
        _LAYERS_BUILT[link.group.group_name] += 1
        flags = (
            _INFERENCE_ONLY * _local_experts.is_inference_only(experts)
            + 2 * _activation_code(_local_experts.activation_of(experts))
            + _NUMBER * _LAYERS_BUILT[link.group.group_name]
        )
        held = 0 if experts is None else experts.num_experts
        headers = _handshake.agree(link, name, None, [held] * link.size, flags)
        shares = [header.number for header in headers]
        if sum(shares) != self.num_experts:
            raise ValueError(f"num_experts is {self.num_experts}, but the ranks hold {shares}")
        codes, names = (
            (header.flags % _NUMBER // 2 for header in headers),
            dict(enumerate(_ACTIVATIONS)),
        )
        activations = [names.get(code, f"silu with the settings {code:#x}") for code in codes]
        if len(set(activations) - {None}) > 1:
            raise ValueError(f"the ranks disagree: their experts' activations are {activations}")
        self._name = f"{name} number {headers[0].flags // _NUMBER}"
        self._bounds = [0, *itertools.accumulate(shares)]
        self._inference_only = any(header.flags & _INFERENCE_ONLY for header in headers)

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
            y = ops.reshape_result(self._run(rows, ids, weights.float()), x.shape)
        if not self._inference_only:
            return y
        held = _local_experts.named_tensors(self.local_experts).values()
        return ops.forbid_gradient(_NO_GRADIENT, y, x, routing_weights, *held)

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        owner_of, slot_of = self._tables(x.device)
        if not x.is_cpu:
            ids = ids.clamp(-1, self.num_experts)  # Refusing a bad id would cost a sync.
        call = f"{self._name} on {_handshake.describe(x, ('T', x.shape[1]))}, K={ids.shape[1]}"
        route = Route(self._link, call, owner_of[ids], self._dispatch_format, self._combine_format)
        self._calls += 1
        flags = self._grad_flags(x, weights) + _NUMBER * self._calls
        arrivals = route.dispatch(x.detach(), ids.int(), weights.detach(), flags)
        needs = _needs_of_all([flags % _NUMBER for flags in arrivals.flags])
        anchor = torch.empty(0, requires_grad=True) if needs else None
        arrived, slots, arrived_weights = arrivals.x, slot_of[arrivals.ids], arrivals.weights
        if needs & _INPUTS_NEED_GRAD:
            arrived, arrived_weights = Dispatch.apply(route, arrivals, x, weights, anchor)
        outputs = self._run_experts(arrived, slots, arrived_weights.masked_fill(slots < 0, 0))
        if not needs:
            return route.combine(outputs)
        y: Tensor = Combine.apply(route, arrivals.flags[0] // _NUMBER, outputs, arrived, anchor)
        return y

    def _run_experts(self, x: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        if not self.local_range:
            return torch.empty_like(x)
        outputs: Tensor = self.local_experts(x, slots, weights)
        if outputs.shape != x.shape:
            raise ValueError(f"local_experts returned {list(outputs.shape)} for {list(x.shape)}")
        modes.refuse_tangents(NO_FORWARD_MODE, outputs)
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
            tensors = _local_experts.named_tensors(experts).values()
            trainable = any(tensor.requires_grad for tensor in tensors)
        inputs = x.requires_grad or weights.requires_grad
        return _GRAD_MODE | _INPUTS_NEED_GRAD * inputs | _EXPERTS_NEED_GRAD * trainable

    def _check(self, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        modes.refuse_tracing("ExpertParallelMoE")
        if modes.is_transformed():
            raise NotImplementedError(NO_FORWARD_MODE)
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
        modes.refuse_tangents(NO_FORWARD_MODE, x, weights)
        self._check_experts(x)
        if x.is_cpu and ids.numel():
            lowest, highest = map(int, ids.aminmax())
            if lowest < -1 or highest > self.num_experts:
                bad = lowest if lowest < -1 else highest
                raise ValueError(f"expert_ids must be from -1 to {self.num_experts}, got {bad}")

    def _check_experts(self, x: Tensor) -> None:
        experts = self.local_experts
        hidden = getattr(experts, "hidden_size", x.shape[-1])
        if x.shape[-1] != hidden:
            raise ValueError(f"x has rows of {x.shape[-1]}, but the experts take {hidden}")
        if isinstance(experts, _local_experts.Weights):
            experts.check(x)
        elif not x.is_cpu and _local_experts.is_cpu_experts(experts):
            raise ValueError(f"x is on {x.device}, but the experts are on the CPU")
        ddp = DistributedDataParallel._get_active_ddp_module()
        if ddp is not None and ddp not in self._checked_wrappers:
            _local_experts.check_not_replicated(experts, ddp, self._ranks)
            self._checked_wrappers.add(ddp)


def _needs_of_all(flags: list[int]) -> int:
    """If one rank needs a gradient, all must take part in computing it."""
    needs = functools.reduce(operator.or_, flags) & ~_GRAD_MODE
    disabled = [rank for rank, flag in enumerate(flags) if not flag & _GRAD_MODE]
    if needs and disabled:
        raise ValueError(f"the ranks disagree: some need gradients, but {disabled} disabled them")
    return needs


def _activation_code(name: str | None) -> int:
    """An index into `_ACTIVATIONS`, or above those, a hash of SiLU's settings."""
    if name in _ACTIVATIONS:
        return _ACTIVATIONS.index(name)
    try:
        settings = repr(find_activation(str(name))).encode()
    except ValueError:  # The user's own experts may call theirs anything.
        return 0
    return len(_ACTIVATIONS) + zlib.crc32(settings) % (_NUMBER // 2 - len(_ACTIVATIONS))
