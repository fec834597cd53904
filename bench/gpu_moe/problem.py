"""A case's inputs, and the check that every result passes before it is timed."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from moekit.bench.harness.runner import Verdict
from moekit.bench.peers import torch_moe
from moekit.bench.shapes import Shape
from moekit.golden.compare import Comparison, Tolerance, compare
from moekit.golden.gpu_moe import tolerance

Layer = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

# The peers round every intermediate, and some add in 16 bits.
PEER_SLACK = 3.0
_GRADIENTS = ("d_x", "d_gate_up", "d_down", "d_routing_weights")
_SAMPLED_ROWS = 64
_CHUNK_ELEMENTS = 2**26


@dataclasses.dataclass(frozen=True)
class Case:
    shape: Shape
    tokens: int
    dtype: torch.dtype

    @property
    def input_bytes(self) -> int:
        """Of `Inputs` without the experts."""
        shape = self.shape
        return self.tokens * (4 * shape.hidden_size + 4 * shape.num_experts + 14 * shape.top_k)

    def keys(self, mode: str) -> dict[str, Any]:
        quant_mode = {torch.bfloat16: "bf16", torch.float16: "fp16"}[self.dtype]
        sizes = {**dataclasses.asdict(self.shape), "tokens": self.tokens}
        return {"mode": mode, **sizes, "quant_mode": quant_mode}

    def __str__(self) -> str:
        return f"T={self.tokens} {self.shape}"


class Inputs:
    """Seeded tokens and uniform routing, with the experts' weights if they are wanted."""

    def __init__(self, case: Case, device: torch.device, *, experts: bool = True) -> None:
        shape, generator = case.shape, torch.Generator(device).manual_seed(0)

        def normal(*sizes: int) -> Tensor:
            return torch.randn(sizes, generator=generator, device=device, dtype=case.dtype)

        hidden, width = shape.hidden_size, shape.intermediate_size
        self.x, self.dy = normal(case.tokens, hidden), normal(case.tokens, hidden)
        scores = torch.rand(case.tokens, shape.num_experts, generator=generator, device=device)
        weights, self.ids = scores.topk(shape.top_k)
        self.weights = (weights / shape.top_k).to(case.dtype)
        if experts:
            self.gate_up = normal(shape.num_experts, 2 * width, hidden).mul_(hidden**-0.5)
            self.down = normal(shape.num_experts, hidden, width).mul_(width**-0.5)

    def floats(self) -> list[Tensor]:
        return [self.x, self.gate_up, self.down, self.weights]

    def bind(self, layer: Layer, train: bool) -> "Step":
        return Step(layer, self.floats(), self.ids, self.dy if train else None)

    def reference(self, train: bool) -> dict[str, Tensor]:
        """The masked loop in float32. The tests hold that loop to the float64 goldens."""
        floats = [tensor.float() for tensor in self.floats()]
        return Step(torch_moe.masked, floats, self.ids, self.dy.float() if train else None)()


class Step:
    """One forward pass, and with `dy` the backward pass to all four gradients."""

    def __init__(self, layer: Layer, floats: list[Tensor], ids: Tensor, dy: Tensor | None) -> None:
        self._layer, self._ids, self._dy = layer, ids, dy
        self._leaves = [tensor.detach().requires_grad_(dy is not None) for tensor in floats]

    def forward(self) -> Tensor:
        x, gate_up, down, weights = self._leaves
        return self._layer(x, gate_up, down, self._ids, weights)

    def __call__(self) -> dict[str, Tensor]:
        y = self.forward()
        if self._dy is None:
            return {"y": y}
        grads = torch.autograd.grad(y, self._leaves, self._dy)
        return {"y": y.detach(), **dict(zip(_GRADIENTS, grads, strict=True))}

    def footprint(self) -> dict[str, int]:
        """What a step costs on a GPU besides time: memory, and waits for the device.

        The peak is above the inputs and includes the results. What is kept excludes both.
        """
        before = _requested_bytes("current")
        y = self.forward()
        kept = _requested_bytes("current") - before - y.nbytes
        del y
        torch.cuda.reset_peak_memory_stats()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        syncs = sum("called a synchronizing" in str(warning.message) for warning in caught)
        return {"peak_bytes": _requested_bytes("peak") - before, "kept_bytes": kept, "syncs": syncs}


def _requested_bytes(which: str) -> int:
    # Not the allocated bytes, which depend on what blocks the allocator had at hand.
    return int(torch.cuda.memory_stats()[f"requested_bytes.all.{which}"])


def judge(
    results: Mapping[str, Tensor],
    reference: Mapping[str, Tensor],
    dtype: torch.dtype,
    slack: float = 1.0,
) -> Verdict:
    """The error is that of the worst row in any of the results."""
    worst = 0.0
    for name, expected in reference.items():
        base = tolerance(name, dtype)
        limit = Tolerance(slack * base.row, slack * base.element, base.floor)
        comparison = compare_worst_rows(results[name], expected, limit, dtype)
        if not comparison:
            return Verdict(comparison.row_error, f"{name}: {comparison}")
        worst = max(worst, comparison.row_error)
    return Verdict(worst)


def compare_worst_rows(
    actual: Tensor, expected: Tensor, limit: Tolerance, dtype: torch.dtype
) -> Comparison:
    """The rule runs on the host, too slowly for gigabytes, so the device picks the rows to judge.

    They are those with the largest errors, and an even sample that gives the tensor's size.
    """
    if actual.shape != expected.shape or expected.numel() <= _SAMPLED_ROWS * expected.shape[-1]:
        return compare(actual, expected, limit, dtype=dtype)
    actual, expected = actual.flatten(0, -2), expected.flatten(0, -2)
    step = max(1, _CHUNK_ELEMENTS // expected.shape[1])
    differences = (a - e for a, e in zip(actual.split(step), expected.split(step), strict=True))
    errors = torch.cat(
        [torch.stack([d.norm(dim=1), d.abs().amax(dim=1)], dim=1) for d in differences]
    )
    sizes = expected.norm(dim=1)
    errors /= sizes.clamp(min=limit.floor * sizes.square().mean().sqrt())[:, None]
    sample = torch.linspace(0, len(sizes) - 1, _SAMPLED_ROWS, dtype=torch.float64).long()
    rows = torch.cat([errors.topk(4, dim=0).indices.flatten().cpu(), sample])
    found = compare(actual[rows], expected[rows], limit, dtype=dtype)
    if not (found.worst_row and found.worst_index):
        return found
    row, (place, column) = found.worst_row[0], found.worst_index
    return dataclasses.replace(
        found, worst_row=(int(rows[row]),), worst_index=(int(rows[place]), column)
    )
