"""Finds the outputs that do not depend on the inputs, for which a constant would pass."""

from torch import Tensor

from moekit.golden.compare import compare
from moekit.tools.verify.options import Options
from moekit.tools.verify.reference_process.reference import Baseline
from moekit.tools.verify.reference_process.tolerance import floor_for
from moekit.tools.verify.shared import tensors


class Dependence:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._first_inputs: dict[str, Tensor] | None = None
        self._inputs_differ = False
        self._constant: dict[str, Tensor] = {}

    def observe(self, baseline: Baseline) -> None:
        inputs, outputs = tensors.named_inputs(baseline.inputs), baseline.expected
        if self._first_inputs is None:
            self._first_inputs = {name: tensors.condensed(value) for name, value in inputs.items()}
            # Gradients are left out, since that of any bias is constant.
            self._constant = {
                name: tensors.condensed(value)
                for name, value in outputs.items()
                if name.startswith("output") and tensors.is_dense(value) and value.numel()
            }
            return
        self._constant = {
            name: first
            for name, first in self._constant.items()
            if tensors.is_dense(value := outputs.get(name))
            and compare(tensors.condensed(value), first, floor_for(first, self._options))
        }
        if self._constant and not self._inputs_differ:
            self._inputs_differ = any(
                name not in inputs or not tensors.identical(tensors.condensed(inputs[name]), first)
                for name, first in self._first_inputs.items()
            )

    def constant_outputs(self) -> list[str]:
        """Those that stayed within the tolerance's floor of their first values."""
        return list(self._constant) if self._inputs_differ else []
