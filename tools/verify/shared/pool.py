"""The inputs of the timed calls. Both processes compute the same ones from the same draws."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from moekit.tools.verify.shared import tensors
from moekit.tools.verify.shared.tensors import Inputs

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class InputPool:
    """Gives each of `draws` in turn, then ever new weighted averages of two.

    An average keeps what both draws share, such as a sign, symmetry, zeros or a sum of 1.
    """

    def __init__(self) -> None:
        self.draws: list[Inputs] = []
        self._finite: dict[tuple[int, str], bool] = {}

    def inputs(self, number: int, old: Mapping[str, Tensor] | None = None) -> Inputs:
        """Those of one call, in new tensors or in those of `old`."""
        lap, index = divmod(number, len(self.draws))
        if not lap:
            return tensors.copied(self.draws[index], old)
        others = tensors.named_inputs(self.draws[(index + 1) % len(self.draws)])
        weight = 0.05 + 0.4 * (lap * _GOLDEN_RATIO % 1)

        def average_finite(ours: Tensor, theirs: Tensor) -> Tensor:
            return torch.where((ours - theirs).isfinite(), ours.lerp(theirs, weight), ours)

        def average(name: str, ours: Tensor) -> Tensor:
            target, theirs = tensors.buffer_for(ours, (old or {}).get(name)), others.get(name)
            if theirs is None or not tensors.same_layout(ours, theirs):
                return tensors.overwrite(target, ours)
            if not tensors.is_continuous(ours):
                return tensors.overwrite(target, ours)
            if (index, name) not in self._finite:
                misses = tensors.count(lambda a, b: ~(a - b).isfinite(), ours, theirs)
                self._finite[index, name] = not misses
            if self._finite[index, name] and ours.is_contiguous():
                # One pass over the data instead of six, before each of several hundred calls.
                torch.lerp(ours, theirs, weight, out=target.data)
                return target
            return tensors.fill(target, average_finite, ours, theirs)

        return tensors.map_inputs(average, self.draws[index])
