"""Stand-ins for a model's matrices. Each reads its weights when it is called, and then drops them.

The whole sample passes in one call, so a module has all its inputs at once and can round its
weights there and then. It returns the exact product, so no module's rounding depends on another's.
"""

import dataclasses
import weakref
from collections.abc import Callable

import torch
import torch.nn.functional as F

from moekit.kernels.base.cpu import CpuPool
from moekit.kernels.checkpoints import Layer
from moekit.kernels.cpu_matmul import error_shares, pack_with_feedback
from moekit.kernels.formats import layer_formats
from moekit.kernels.formats.gating import activate, derivatives
from moekit.kernels.models.calibration import _hessian
from moekit.kernels.models.calibration._progress import Progress

# An expert that saw fewer tokens keeps the bytes that it would have had without calibration.
MIN_EXPERT_TOKENS = 32


def _estimate(
    name: str, inputs: torch.Tensor, shrinkage: _hessian.Shrinkage
) -> torch.Tensor | None:
    if not inputs.square().sum().isfinite():
        raise ValueError(f"on the calibration text, the inputs of {name} are not finite")
    return _hessian.estimate(inputs.flatten(0, -2), shrinkage)


@dataclasses.dataclass
class Rounder:
    pool: CpuPool
    progress: Progress
    device: torch.device
    # Queries, keys and values share their input, and so its factorisation.
    _last: tuple[Callable[[], torch.Tensor | None], torch.Tensor | None] = (lambda: None, None)

    def shares(
        self, name: str, inputs: torch.Tensor, shrinkage: _hessian.Shrinkage
    ) -> torch.Tensor | None:
        if self._last[0]() is not inputs:
            hessian = _estimate(name, inputs, shrinkage)
            self._last = weakref.ref(inputs), None if hessian is None else error_shares(hessian)
        return self._last[1]

    def round(self, shares: torch.Tensor | None, weight: torch.Tensor) -> torch.Tensor | None:
        return None if shares is None else pack_with_feedback([weight], shares, self.pool)


class StreamedLinear(torch.nn.Linear):
    """It is rounded if it has a `name`. The head's product is of no use, so it has no outputs."""

    def __init__(
        self,
        original: torch.nn.Linear,
        read: Callable[[], torch.Tensor],
        rounder: Rounder,
        name: str | None,
        is_head: bool,
    ) -> None:
        torch.nn.Module.__init__(self)
        self.in_features, self.out_features = original.in_features, original.out_features
        self.register_parameter("bias", original._parameters["bias"])
        self._read, self._rounder, self._name, self._is_head = read, rounder, name, is_head

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        return self._read().to(self._rounder.device, torch.float32)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight, rounder = self.weight, self._rounder
        if self._name:
            ends_mlp = self._name.endswith(("down_proj", "output_linear"))
            shrinkage = _hessian.INTERMEDIATE if ends_mlp else _hessian.HIDDEN
            strips = rounder.round(rounder.shares(self._name, input, shrinkage), weight)
            rounder.progress.save(self._name, strips)
        return input[..., :0] if self._is_head else F.linear(input, weight, self.bias)


class StreamedExperts(torch.nn.Module):
    """Each expert has two Hessians, in which a token counts by its effect on the output."""

    def __init__(self, layer: Layer, format: str | None, rounder: Rounder) -> None:
        super().__init__()
        self._layer, self._format, self._rounder = layer, format, rounder

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        layer, rounder, geometry = self._layer, self._rounder, self._layer.geometry
        # A checkpoint's own four-bit values are kept, in gate and up, in down, or in all three.
        formats = layer_formats(layer.cpu_format(self._format))
        shared = _estimate(geometry.name, x, _hessian.HIDDEN) if formats[0] == "int4" else None
        rows, ids, weights = x.flatten(0, -2), ids.flatten(0, -2), weights.flatten(0, -2)
        y, strips = torch.zeros_like(rows), {}
        biases = layer.read_biases(range(geometry.num_experts))
        used = [expert for expert in ids.unique().tolist() if 0 <= expert < geometry.num_experts]
        for expert, matrices in zip(used, layer.read(used), strict=True):
            *inward, down = (matrix.to(rows) for matrix in matrices if matrix is not None)
            if not (inward[0].sum() + inward[-1].sum() + down.sum()).isfinite():
                layer.pack([expert], self._format, rounder.pool)  # Its error names the tensor.
            bias = [b if b is None else b[expert].to(rows) for b in biases or [None] * 3]
            tokens, ranks = (ids == expert).nonzero(as_tuple=True)
            inputs, weight = rows[tokens], weights[tokens, ranks, None].to(rows)
            projected = [F.linear(inputs, inward[i], bias[i - 1]) for i in range(-len(inward), 0)]
            hidden = activate(projected[0], projected[-1], geometry.gating.activation)
            y.index_add_(0, tokens, F.linear(hidden, down, bias[2]).mul_(weight))
            if len(tokens) >= MIN_EXPERT_TOKENS:
                own = gate_up = None
                if formats[-1] == "int4":
                    own = rounder.shares(geometry.name, hidden * weight, _hessian.INTERMEDIATE)
                if shared is not None:
                    slopes = self._slopes(projected, down).mul_(weight)
                    shares = error_shares(_hessian.of_expert(inputs, slopes, shared))
                    by_row = _hessian.sensitivities(slopes).chunk(len(inward))
                    gate_up = pack_with_feedback(inward, shares, rounder.pool, by_row)
                strips[expert] = gate_up, rounder.round(own, down)
        rounder.progress.save(geometry.name, strips)
        return y.view(x.shape)

    def _slopes(self, projected: list[torch.Tensor], down: torch.Tensor) -> torch.Tensor:
        """The length of the output's derivative by each product of the gate, and then of up."""
        lengths = torch.linalg.vector_norm(down, dim=0)
        if len(projected) == 1:  # Without a gate, the activation is a squared ReLU.
            return 2 * projected[0].relu() * lengths
        parts = derivatives(projected[0], projected[1], self._layer.geometry.gating.activation)
        return torch.cat([part * lengths for part in parts], dim=1)
