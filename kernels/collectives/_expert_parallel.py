"""An expert layer whose experts are spread over the ranks of a process group."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moekit.kernels.collectives import _handshake
from moekit.kernels.collectives._formats import DENSE_TYPES, find_format
from moekit.kernels.collectives._link import Link
from moekit.kernels.collectives._token_exchange import Combine, Dispatch, Route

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
            self.local_experts = _adopt(local_experts, activation)
        held = 0 if self.local_experts is None else self.local_experts.num_experts
        self._name = f"ExpertParallelMoE({num_experts} experts, {format}, {quantize_combine=})"
        flags = _INFERENCE_ONLY * _is_cpu_experts(local_experts)
        greetings = _handshake.agree(link, self._name, None, [held] * link.size, flags)
        shares = [greeting.number for greeting in greetings]
        if sum(shares) != num_experts or num_experts < 1:
            raise ValueError(f"num_experts is {num_experts}, but the ranks hold {shares}")
        self.num_experts = num_experts
        self._bounds = [0, *itertools.accumulate(shares)]
        self._bounds_on: dict[torch.device, Tensor] = {}
        self._inference_only = any(greeting.flags for greeting in greetings)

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
        link = self._link
        if x.device not in self._bounds_on:
            self._bounds_on[x.device] = torch.tensor(self._bounds, device=x.device)
        bounds = self._bounds_on[x.device]
        # Ids that name no expert get the owners -1 and `link.size`, whose rows are dropped.
        owners = torch.bucketize(ids.contiguous(), bounds, right=True) - 1
        visits = torch.zeros(link.size + 2, x.shape[0], dtype=torch.bool, device=x.device)
        visits = visits.scatter_(0, owners.T + 1, True)[1:-1]
        sent = visits.sum(1).tolist()

        call = f"{self._name} on {_handshake.describe(x, ('T', x.shape[1]))}, K={ids.shape[1]}"
        greetings = _handshake.agree(link, call, x, sent, self._grad_flags(x, weights))
        anchors = _anchors([greeting.flags for greeting in greetings])
        ranks, tokens = torch.nonzero_static(visits, size=sum(sent)).unbind(1)
        received = [greeting.number for greeting in greetings]
        formats = self._dispatch_format, self._combine_format
        route = Route(link, call, visits, tokens, sent, received, *formats)

        served = owners.index_select(0, tokens) == ranks[:, None]
        ids = torch.where(served, ids.index_select(0, tokens) - bounds[ranks, None], -1).int()
        weights = torch.where(served, weights.index_select(0, tokens), 0.0)
        arrived, ids, weights = Dispatch.apply(route, x, ids, weights, anchors[0])
        if self.local_range:
            answers = self.local_experts(arrived, ids, weights).to(x.dtype)
            if answers.shape != arrived.shape:
                raise ValueError(
                    f"local_experts returned {list(answers.shape)} for {list(arrived.shape)}"
                )
        else:
            answers = torch.empty_like(arrived)
        y: Tensor = Combine.apply(route, answers, arrived, anchors[1])
        return y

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


def _adopt(experts: Any, activation: str | None) -> Any:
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


def _anchors(flags: list[int]) -> list[Tensor]:
    """Inputs that make Dispatch's and Combine's backward run on all ranks if one rank needs it."""
    needs = [
        any(flag & reasons for flag in flags)
        for reasons in (_INPUTS_NEED_GRAD, _INPUTS_NEED_GRAD | _EXPERTS_NEED_GRAD)
    ]
    disabled = [rank for rank, flag in enumerate(flags) if not flag & _GRAD_MODE]
    if any(needs) and disabled:
        raise ValueError(f"the ranks disagree: some need gradients, but {disabled} disabled them")
    return [torch.empty(0, requires_grad=need) for need in needs]
