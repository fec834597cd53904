"""The reference: its inputs, its outputs, and how far those can be trusted."""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from moekit.golden.compare import Comparison
from moekit.tools.verify.options import Options
from moekit.tools.verify.shared import source, tensors
from moekit.tools.verify.shared.model import LoadedModel, Outcome, convert_floats
from moekit.tools.verify.shared.tensors import Inputs, Outputs

TF32_EPS = 2.0**-10
_PERTURBED_RUNS = 6
# Far from the inputs' seeds: noise from their own stream would push them all one way.
_NOISE_SEED = 0x9E3779B9
_NARROW_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_NARROWING_METHODS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)


class _InFloat64(TorchFunctionMode):
    """Turns a model's own casts, such as `x.float()` before a softmax, into casts to float64."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        def widen(value: Any) -> Any:
            narrow = isinstance(value, torch.dtype) and value in _NARROW_FLOATS
            return torch.float64 if narrow else value

        if func in _NARROWING_METHODS:
            return args[0].double()
        if func is torch.Tensor.view:
            return func(*args, **(kwargs or {}))
        return func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


def _enter_float64(model: torch.nn.Module) -> None:
    forward = model.forward

    def wide_forward(*arguments: Any) -> Any:
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with _InFloat64():
                return forward(*arguments)
        finally:
            torch.set_default_dtype(default)

    convert_floats(model, torch.float64)
    model.forward = wide_forward


def observed(outcome: Outcome) -> Outputs:
    """A call's outputs, and the inputs that it updated as a side effect."""
    updated = {k: v for k, v in outcome.changed.items() if k not in outcome.returned}
    return outcome.outputs | updated


class Reference:
    def __init__(self, model: LoadedModel, options: Options) -> None:
        self.model, self.options = model, options
        self.float64_failure: str | None = None
        self._wide: LoadedModel | None = None
        self._wide_devices = list(dict.fromkeys([model.device, torch.device("cpu")]))

    def draw(self, seed: int) -> Inputs:
        tensors.seed_everything(seed)
        inputs = source.require(self.model.problem, "get_inputs")()
        if not isinstance(inputs, list | tuple):
            raise TypeError(f"get_inputs() must return a list, not a {type(inputs).__name__}")
        dtype = self.options.dtype and getattr(torch, self.options.dtype)

        def convert(_: str, value: torch.Tensor) -> torch.Tensor:
            wanted = dtype if tensors.is_wide_float(value) else None
            return tensors.strided(value, value.stride(), self.model.device, wanted)

        return tensors.map_inputs(convert, list(inputs))

    def forget_model(self) -> None:
        """Call after changing the model's parameters."""
        self._wide = None

    def in_float64(self, inputs: Inputs) -> Outputs:
        """On the device if it can, else on the CPU. Empty if the reference cannot run so at all."""

        def widen(_: str, value: torch.Tensor) -> torch.Tensor:
            return value.double() if tensors.is_wide_float(value) else value

        while self._wide_devices:
            try:
                if self._wide is None:
                    model = copy.deepcopy(self.model.module).to(self._wide_devices[0])
                    _enter_float64(model)
                    self._wide = self.model.with_module(model, self._wide_devices[0])
                return observed(self._wide.run(tensors.map_inputs(widen, inputs)))
            except Exception as error:
                self._wide = None
                del self._wide_devices[0]
                if not self._wide_devices:
                    self.float64_failure = source.describe(error)[0]
        return {}

    def perturbed(self, inputs: Inputs, seed: int) -> Outputs:
        """The outputs for inputs that are off by about one rounding."""
        generator = torch.Generator(self.model.device).manual_seed(_NOISE_SEED + seed)

        def perturb(_: str, value: torch.Tensor) -> torch.Tensor:
            if not tensors.is_continuous(value):
                return value
            step = torch.finfo(value.dtype).eps
            if value.dtype == torch.float32:
                # Arithmetic in float32 rounds at every step; in the half types it mostly does not.
                step = TF32_EPS if self.options.allow_tf32 else 4 * step
            noise = torch.rand(value.shape, generator=generator, device=value.device) * 2 - 1
            moved = (value + value * noise * step).to(value.dtype)
            # Within the old range, which may be all that the reference accepts.
            return torch.where(moved.isfinite(), moved.clamp(value.min(), value.max()), value)

        return observed(self.model.run(tensors.map_inputs(perturb, inputs)))


class Baseline:
    """The reference's outputs for one set of inputs. The costly ones are computed on demand."""

    def __init__(self, reference: Reference, inputs: Inputs, timed_call: int | None = None) -> None:
        """Of a timed call, only the sample that its number picks is looked at."""
        self.inputs, self._reference, self._timed_call = inputs, reference, timed_call
        self.outcome = reference.model.run(inputs)
        whole = timed_call is None
        self.expected = self._viewed(observed(self.outcome) if whole else self.outcome.outputs)

    def _viewed(self, outputs: Outputs) -> Outputs:
        if self._timed_call is None:
            return outputs
        return {name: tensors.sample(value, self._timed_call) for name, value in outputs.items()}

    def located(self, name: str, comparison: Comparison) -> Comparison:
        """Restates a comparison of samples with the indices of the whole output."""
        if self._timed_call is None or comparison.worst_index is None:
            return comparison
        shape = self.outcome.outputs[name].shape
        row, index = (
            tensors.index_in_whole(place, shape, self._timed_call)
            for place in ((*(comparison.worst_row or ()), 0), comparison.worst_index)
        )
        return dataclasses.replace(comparison, worst_row=row[:-1], worst_index=index)

    @functools.cached_property
    def _in_float64(self) -> Outputs:
        return self._viewed(self._reference.in_float64(self.inputs))

    def _like_expected(self, name: str, outputs: Outputs) -> torch.Tensor | None:
        value, expected = outputs.get(name), self.expected[name]
        fits = tensors.is_dense(value) and value.shape == expected.shape
        return value.to(expected.device) if fits and value is not None else None

    def exact(self, name: str) -> torch.Tensor | None:
        return self._like_expected(name, self._in_float64)

    def perturbed(self, name: str) -> Iterator[torch.Tensor]:
        if any(map(tensors.is_continuous, tensors.named_inputs(self.inputs).values())):
            for seed in range(_PERTURBED_RUNS):
                outputs = self._viewed(self._reference.perturbed(self.inputs, seed))
                if (value := self._like_expected(name, outputs)) is not None:
                    yield value
