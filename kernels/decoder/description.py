"""The parts of a decoder. Native code reads their tensors in place, so it sees edits to the values.

Each part checks that its sizes fit together, and raises ValueError if they do not.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from moekit.kernels._native import decoder as _native
from moekit.kernels.base.torch.checks import address, check_cpu_tensor, check_shape
from moekit.kernels.cpu_matmul import PackedMatrix
from moekit.kernels.cpu_moe import CpuExperts, Tiling
from moekit.kernels.formats import ACTIVATIONS, DTYPE_CODES


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"the sizes of its {what} do not fit together")


def _row(tensor: Tensor | None, *shape: int) -> Any:
    if tensor is None:
        return _native.Row(0, 0)
    check_cpu_tensor("a weight", tensor)
    check_shape("a weight", tensor, shape)
    if not tensor.is_contiguous():
        raise ValueError("a weight is not contiguous")
    return _native.Row(address("a weight", tensor), DTYPE_CODES[tensor.dtype])


@dataclass(frozen=True)
class Linear:
    """`x @ weight.T + bias`. With no weight, it stands for a layer that the model lacks."""

    weight: Tensor | PackedMatrix | None = None
    bias: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = (0, 0) if self.weight is None else self.weight.shape
        return rows, columns

    def native(self) -> Any:
        bias = _row(self.bias, self.shape[0])
        if isinstance(self.weight, PackedMatrix):
            return _native.Linear(self.weight.native, _row(None), *self.shape, bias)
        return _native.Linear(None, _row(self.weight, *self.shape), *self.shape, bias)


@dataclass(frozen=True)
class Norm:
    """`x / sqrt(mean(x * x) + epsilon) * (weight + weight_offset)`; with no weight, `x`."""

    weight: Tensor | None = None
    epsilon: float = 0.0
    weight_offset: float = 0.0

    @property
    def size(self) -> int:
        return 0 if self.weight is None else self.weight.numel()

    def native(self) -> Any:
        weight = _row(self.weight, self.size)
        return _native.Norm(weight, self.size, self.epsilon, self.weight_offset)


class Rotary(NamedTuple):
    """Rotates `size` values of a head. A pair is two neighbours, or else lies `size / 2` apart."""

    size: int
    is_interleaved: bool = False


@dataclass(frozen=True)
class Softmax:
    """A query sees the last `window` positions, or with 0 all. `sinks` are logits by head."""

    heads: int
    scale: float
    window: int = 0
    sinks: Tensor | None = None

    def native(self) -> Any:
        return _native.Softmax(self.heads, self.scale, self.window, _row(self.sinks, self.heads))


class CacheShape(NamedTuple):
    kv_heads: int
    key_dim: int
    value_dim: int
    is_latent: bool


@dataclass(frozen=True)
class GroupedAttention:
    """Query heads share key and value heads. A norm covers either one head or all of them.

    `clip`, unless 0, bounds queries, keys and values. If `q` has two vectors for each head, a
    sigmoid of the second scales that head's result.
    """

    q: Linear
    k: Linear
    v: Linear
    o: Linear
    rotary: Rotary
    softmax: Softmax
    q_norm: Norm = Norm()
    k_norm: Norm = Norm()
    clip: float = 0.0

    @property
    def cache_shape(self) -> CacheShape:
        size = self.o.shape[1] // self.softmax.heads
        return CacheShape(self.k.shape[0] // size, size, size, False)

    def check(self, hidden: int) -> None:
        (kv_heads, size, _, _), heads = self.cache_shape, self.softmax.heads
        is_gated = self.q.shape == (2 * heads * size, hidden)
        _require(kv_heads and heads % kv_heads == 0, "heads")
        _require(is_gated or self.q.shape == (heads * size, hidden), "queries")
        _require(self.k.shape == self.v.shape == (kv_heads * size, hidden), "keys and values")
        _require(self.o.shape == (hidden, heads * size), "output")
        _require(self.q_norm.size in (0, size, size if is_gated else heads * size), "query norm")
        _require(self.k_norm.size in (0, size, kv_heads * size), "key norm")
        _require(self.rotary.size % 2 == 0 and 0 < self.rotary.size <= size, "rotary embedding")

    def native(self) -> Any:
        is_gated = self.q.shape[0] > self.o.shape[1]
        parts = self.q, self.k, self.v, self.o, self.q_norm, self.k_norm
        rest = self.clip, is_gated, _native.Rotary(*self.rotary), self.softmax.native()
        return _native.GroupedAttention(*(part.native() for part in parts), *rest)


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's MLA. The queries are `q_b(q_norm(q_a(x)))`, or with no `q_b`, `q_a(x)`."""

    q_a: Linear
    q_b: Linear
    kv_a: Linear
    kv_b: Linear
    o: Linear
    q_norm: Norm
    kv_norm: Norm
    rotary: Rotary
    softmax: Softmax

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(1, self.kv_a.shape[0], self.kv_norm.size, True)

    def check(self, hidden: int) -> None:
        heads, rank, rotary = self.softmax.heads, self.kv_norm.size, self.rotary.size
        value = self.o.shape[1] // heads
        plain = self.kv_b.shape[0] // heads - value
        queries, q_rank = heads * (plain + rotary), self.q_norm.size
        if isinstance(self.kv_b.weight, PackedMatrix) or self.kv_b.bias is not None:
            raise ValueError("its kv_b is packed or has a bias")
        _require(min(rank, rotary, value, plain) > 0 and rotary % 2 == 0, "heads")
        _require(self.q_a.shape == (q_rank or queries, hidden), "queries")
        _require(self.q_b.shape == ((queries, q_rank) if q_rank else (0, 0)), "queries")
        _require(self.kv_a.shape == (rank + rotary, hidden), "latent")
        _require(self.kv_b.shape == (heads * (plain + value), rank), "keys and values")
        _require(self.o.shape == (hidden, heads * value), "output")

    def native(self) -> Any:
        parts = self.q_a, self.q_b, self.kv_a, self.kv_b, self.o, self.q_norm, self.kv_norm
        rest = _native.Rotary(*self.rotary), self.softmax.native()
        return _native.LatentAttention(*(part.native() for part in parts), *rest)


@dataclass(frozen=True)
class Router:
    """Scores experts by softmax or by sigmoid, and takes the `top_k` best.

    `selection_bias` counts in the choice but not in the weights. Only experts of the best
    `kept_groups` of the `groups` can be chosen. The weights may be normalised, and are scaled.
    """

    logits: Linear = Linear()
    top_k: int = 0
    uses_sigmoid: bool = False
    normalizes: bool = True
    selection_bias: Tensor | None = None
    groups: int = 1
    kept_groups: int = 1
    scale: float = 1.0

    def check(self) -> None:
        experts = self.logits.shape[0]
        _require(0 < self.kept_groups <= self.groups and experts % self.groups == 0, "groups")
        _require(self.top_k <= experts // self.groups * self.kept_groups, "router")
        _require(self.selection_bias is None or self.selection_bias.shape == (experts,), "bias")

    def native(self) -> Any:
        experts = self.logits.shape[0]
        scoring = self.uses_sigmoid, self.normalizes, _row(self.selection_bias, experts)
        groups = self.groups, self.kept_groups
        return _native.Router(self.logits.native(), self.top_k, *scoring, *groups, self.scale)


@dataclass(frozen=True)
class FeedForward:
    """Routed experts, a gated MLP, or their sum. A sigmoid of `shared_gate` scales the MLP.

    For the GPU's step, `experts` is any function of the tokens, the ids and the weights.
    """

    router: Router = Router()
    experts: CpuExperts | Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    gate: Linear = Linear()
    up: Linear = Linear()
    down: Linear = Linear()
    activation: str = "silu"
    shared_gate: Linear = Linear()

    def check(self, hidden: int) -> None:
        experts, width = self.experts, self.gate.shape[0]
        self.router.check()
        if experts is not None:
            _require(self.router.top_k > 0 and self.router.logits.shape[1] == hidden, "router")
        if isinstance(experts, CpuExperts):
            _require(experts.hidden_size == hidden, "experts")
            _require(self.router.logits.shape == (experts.num_experts, hidden), "router")
        shape = (width, hidden) if width else (0, 0)
        _require(self.gate.shape == self.up.shape == self.down.shape[::-1] == shape, "MLP")
        has_gate = self.shared_gate.weight is not None
        _require(
            not has_gate or (self.shared_gate.shape, self.down.bias) == ((1, hidden), None), "gate"
        )

    def native(self) -> Any:
        experts = self.experts
        if experts is not None and not isinstance(experts, CpuExperts):
            raise ValueError("its experts are not packed on the CPU")
        routed = (experts.native, experts.tiling.native()) if experts else (None, Tiling().native())
        parts = (part.native() for part in (self.gate, self.up, self.down, self.shared_gate))
        code = ACTIVATIONS[self.activation].code
        return _native.FeedForward(self.router.native(), *routed, *parts, code)


Attention = GroupedAttention | LatentAttention


@dataclass(frozen=True)
class Block:
    """`multiplier * op(norm(x))`. A layer is two blocks, each added to the residual stream."""

    op: Attention | FeedForward
    norm: Norm = Norm()
    multiplier: float = 1.0

    def check(self, hidden: int) -> None:
        _require(self.norm.size in (0, hidden), "norm")
        self.op.check(hidden)

    def native(self, hidden: int) -> Any:
        self.check(hidden)
        return _native.Block(self.norm.native(), self.op.native(), self.multiplier)


@dataclass(frozen=True)
class Head:
    """The logits are `scale * linear(norm(x))`."""

    norm: Norm = Norm()
    linear: Linear = Linear()
    scale: float = 1.0

    def check(self, hidden: int) -> None:
        _require(self.norm.size in (0, hidden) and self.linear.shape[1] in (0, hidden), "head")

    def native(self, hidden: int) -> tuple[Any, Any, float]:
        self.check(hidden)
        return self.norm.native(), self.linear.native(), self.scale
