"""The public expert layer."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import torch

from moekit.kernels.base.cpu import CpuPool, pool_or_default
from moekit.kernels.base.torch import modes, ops
from moekit.kernels.base.torch.checks import (
    check_cpu_tensor,
    check_integer,
)
from moekit.kernels.cpu_moe import _call, _packing, _storage, sources, tuning
from moekit.kernels.cpu_moe._spec import Spec, Tiling

DEFAULT_MAX_LEN = 4096
_NO_GRADIENT = "CpuExperts has no gradient; train with moe_experts"

ops.define(
    "cpu_experts(Tensor layer, Tensor x, Tensor ids, Tensor weights, Tensor? addend) -> Tensor",
    lambda layer, *inputs: layer._run_op(*inputs),
    lambda x, *_: x.new_empty(x.shape),
    _NO_GRADIENT,
)


def _forbid_gradient(
    y: torch.Tensor, x: torch.Tensor, weights: torch.Tensor, accumulate: bool
) -> torch.Tensor:
    """What `y` held before keeps its gradient if it was added to, but not if it was overwritten."""
    return ops.forbid_gradient(_NO_GRADIENT, y, x, weights, *(() if accumulate else (y,)))


def _check_options(max_len: int, tiling: Tiling | None) -> None:
    check_integer("max_len", max_len, 1)
    if tiling is not None and not isinstance(tiling, Tiling):
        raise TypeError(f"tiling must be a Tiling, got {tiling!r}")


class CpuExperts:
    """A layer of experts, packed for the CPU. Make one with from_weights, from_experts or load."""

    def __init__(self, packed: _packing.Packed, max_len: int, tiling: Tiling | None) -> None:
        self._packed = packed
        self._max_len = int(max_len)
        self._handle = ops.new_handle(self)
        self.tiling = tiling or tuning.saved_tiling(self)

    @classmethod
    def from_weights(
        cls,
        gate: torch.Tensor | None,
        up: torch.Tensor,
        down: torch.Tensor,
        format: str = "int8",
        **options: Any,
    ) -> Self:
        """Packs `gate` and `up` of shape [E,I,H] and `down` of shape [E,H,I].

        `gate` is None for "relu2". The options are those of `from_experts`.
        """
        triples = sources.unstack(gate, up, down, options.get("activation"), check_cpu_tensor)
        return cls.from_experts(triples, len(up), format, **options)

    @classmethod
    def from_experts(
        cls,
        triples: Iterable[Sequence[Any]],
        num_experts: int,
        format: str = "int8",
        *,
        pool: CpuPool | None = None,
        activation: str = "silu",
        gate_bias: torch.Tensor | None = None,
        up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        expert_map: Iterable[int] | None = None,
        max_len: int = DEFAULT_MAX_LEN,
        tiling: Tiling | None = None,
        isa: str | None = None,
    ) -> Self:
        """Packs each `(gate, up, down)` as it arrives, and keeps no reference to it.

        Args:
            format: "bf16", "int8" or "int4" for float tensors; "group4" for `Group4` matrices,
                and likewise the other group formats. "A+B" is A for gate and up, and B for down.
            activation: "silu", "gelu", "gelu_tanh", "gpt_oss", SiLU with settings as in
                "silu(limit=10)", or "relu2", for which each gate is None.
            gate_bias, up_bias, down_bias: A row for each source expert.
            expert_map: The source expert of each slot. Ids then name slots.
            max_len: Tokens run in chunks of at most this many, which bounds scratch memory.
            tiling: By default this CPU's saved tuning, if any.
            isa: By default MOEKIT_ISA, else the best path.
        """
        _check_options(max_len, tiling)
        biases = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
        packed = _packing.pack(
            triples, num_experts, format, activation, biases, expert_map, pool_or_default(pool), isa
        )
        return cls(packed, max_len, tiling)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        pool: CpuPool | None = None,
        max_len: int = DEFAULT_MAX_LEN,
        tiling: Tiling | None = None,
        isa: str | None = None,
        mmap: bool | None = None,
        verify: bool = True,
        expert_map: Iterable[int] | None = None,
    ) -> Self:
        """Opens a saved layer on any ISA and pool.

        `mmap` uses the file in place, and it must then not be rewritten in place. By default the
        weights are copied if that makes the layer faster and they fit in memory. `verify` reads
        the whole file once, and raises ValueError if it does not match its checksums.
        `expert_map` gives the file's expert for each slot, and copies only those.
        """
        _check_options(max_len, tiling)
        packed = _storage.load(Path(path), pool_or_default(pool), isa, mmap, verify, expert_map)
        return cls(packed, max_len, tiling)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file, atomically."""
        _storage.save(self._packed, Path(path))

    def __call__(
        self,
        x: torch.Tensor,
        expert_ids: torch.Tensor,
        routing_weights: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
        accumulate: bool = False,
    ) -> torch.Tensor:
        """Returns the weighted sum of each token's experts. Ids -1 and E contribute nothing."""
        if modes.is_intercepted():
            _call.check_out(x, out, accumulate)
            y: torch.Tensor = torch.ops.moekit.cpu_experts(
                ops.in_graph(self._handle),
                x,
                expert_ids,
                routing_weights,
                out if accumulate else None,
            )
            return y if out is None else out.copy_(y)
        y = self._run(x, expert_ids, routing_weights, out, accumulate)
        if torch.is_grad_enabled() and (
            x.requires_grad or routing_weights.requires_grad or out is not None
        ):
            return _forbid_gradient(y, x, routing_weights, accumulate)
        return y

    def submit(
        self,
        x: torch.Tensor,
        expert_ids: torch.Tensor,
        routing_weights: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
        accumulate: bool = False,
    ) -> Future[torch.Tensor]:
        """Queues a call. It keeps the tensors alive, but they must not change until it is done."""
        if modes.is_intercepted():
            # A tracer or mode sees only this thread, so the call runs here, after those queued.
            self.pool.submit(lambda: None).result()
            done: Future[torch.Tensor] = Future()
            done.set_result(self(x, expert_ids, routing_weights, out=out, accumulate=accumulate))
            return done
        call, tiling = self._bind(x, expert_ids, routing_weights, out, accumulate), self._tiles
        _forbid_gradient(call.out, x, routing_weights, accumulate)

        def run() -> torch.Tensor:
            self._packed.native.forward(call.arguments, tiling, False)
            return call.out

        return self.pool.submit(run)

    def host_call(
        self,
        x: torch.Tensor,
        expert_ids: torch.Tensor,
        routing_weights: torch.Tensor,
        out: torch.Tensor,
    ) -> _call.HostCall:
        """Binds the layer to contiguous tensors, for cudaLaunchHostFunc."""
        call = self._bind(x, expert_ids, routing_weights, out, False)
        if any(t.is_neg() or not t.is_contiguous() for t in (x, expert_ids, routing_weights)):
            raise ValueError(
                "x, expert_ids and routing_weights must be contiguous, and not negative views"
            )
        _forbid_gradient(out, x, routing_weights, False)
        return _call.HostCall(self._packed, call, self._tiles)

    def _bind(self, *arguments: Any) -> _call.Call:
        return _call.bind(self._packed.spec.hidden_size, self._max_len, *arguments)

    def _run(
        self, x: Any, ids: Any, weights: Any, out: torch.Tensor | None, accumulate: bool
    ) -> torch.Tensor:
        if out is None and not accumulate and type(x) is torch.Tensor and x.is_cpu:
            y = torch.empty_like(x)
            if self._direct_call(x, ids, weights, y, False):
                return y
        elif (
            type(out) is torch.Tensor
            and not out.requires_grad
            and self._direct_call(x, ids, weights, out, bool(accumulate))
        ):
            torch.autograd.graph.increment_version(out)
            return out
        call = self._bind(x, ids, weights, out, accumulate)
        self._packed.native.forward(call.arguments, self._tiles, True)
        return call.out

    def _run_op(self, x: Any, ids: Any, weights: Any, addend: torch.Tensor | None) -> torch.Tensor:
        out = None if addend is None else addend.detach().clone()
        return self._run(x, ids, weights, out, out is not None)

    def dequantize(self, expert: int) -> tuple[Any, torch.Tensor, torch.Tensor]:
        """The gate (or None), up and down that a slot really computes with, in float32."""
        expert = check_integer("expert", expert, 0, self.num_experts - 1)
        *inward, down = _packing.unpack(self.spec, self.native, expert)
        return inward[0] if len(inward) == 2 else None, inward[-1], down

    def memory(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Views of the packed gate and up, and of the packed down, which must not be written to.

        Each list has a uint8 [E, bytes] for each NUMA node. Side by side, they are the rows that
        files and `GpuExperts` hold. A view keeps the layer's memory alive.
        """
        return self._packed.views("gate_up"), self._packed.views("down")

    @property
    def is_mapped(self) -> bool:
        """Whether the weights are used in place in their file."""
        return bool(self._packed.borrowed)

    @property
    def spec(self) -> Spec:
        return self._packed.spec

    @property
    def biases(self) -> Mapping[str, torch.Tensor]:
        """Those that the layer has, under the names of `from_experts`: float32, by slot."""
        return self._packed.biases

    @property
    def native(self) -> Any:
        """The C++ layer, for ops that run it inside a job of their own."""
        return self._packed.native

    @property
    def tiling(self) -> Tiling:
        return self._tiling

    @tiling.setter
    def tiling(self, tiling: Tiling) -> None:
        if not isinstance(tiling, Tiling):
            raise TypeError(f"tiling must be a Tiling, got {tiling!r}")
        self._tiling, self._tiles = tiling, tiling.native()
        self._direct_call = self._packed.native.direct_call(
            torch.Tensor, self._max_len, self._tiles
        )

    @property
    def resolved_tiling(self) -> Tiling:
        """`tiling` with its automatic values, but for task widths, which each call chooses."""
        resolved = self._packed.native.resolve(self._tiles)
        names = "m_block", "k_block", "prefill_min_tokens"
        return dataclasses.replace(self.tiling, **{name: getattr(resolved, name) for name in names})

    @property
    def format(self) -> str:
        return self._packed.spec.format

    @property
    def activation(self) -> str:
        return self._packed.spec.activation

    @property
    def num_experts(self) -> int:
        return self._packed.spec.num_experts

    @property
    def hidden_size(self) -> int:
        return self._packed.spec.hidden_size

    @property
    def intermediate_size(self) -> int:
        return self._packed.spec.intermediate_size

    @property
    def max_len(self) -> int:
        return self._max_len

    @property
    def pool(self) -> CpuPool:
        return self._packed.pool

    @property
    def isa(self) -> str:
        return str(self._packed.native.isa())

    @property
    def nbytes(self) -> int:
        """The size of the packed weights and biases."""
        return int(self._packed.native.gate_up.nbytes() + self._packed.native.down.nbytes())

    @property
    def scratch_nbytes(self) -> int:
        """The working memory that the pool holds now, which all its layers share."""
        return int(self.pool.native.scratch_bytes())

    def __repr__(self) -> str:
        names = "num_experts", "hidden_size", "intermediate_size", "format", "isa"
        return f"CpuExperts({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"
