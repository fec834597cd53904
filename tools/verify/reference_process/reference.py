"""The reference: its inputs, its outputs, and how far those can be trusted."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moekit.golden.compare import Comparison
from moekit.tools.verify.options import Options
from moekit.tools.verify.shared import memory, source, tensors
from moekit.tools.verify.shared.model import LoadedModel, Outcome, convert_floats
from moekit.tools.verify.shared.tensors import Inputs, Outputs

TF32_EPS = 2.0**-10
# From this size of inputs plus outputs on, memory and passes over the data are saved.
LARGE_BYTES = 64 << 20
_BATCH_SLICES = 16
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


def _correction(wide: Tensor, own: Tensor) -> Tensor:
    """NaN and infinity belong where the reference has them in its own type."""
    difference = (tensors.widened(wide.to(own.device)) - tensors.widened(own)).nan_to_num(0, 0, 0)
    return difference.to(torch.complex64 if own.is_complex() else torch.float32).nan_to_num()


def _fits(value: Any, expected: Any) -> bool:
    return tensors.is_dense(value) and tensors.is_dense(expected) and value.shape == expected.shape


class Reference:
    """`is_large` and `is_random` are known once it has run."""

    def __init__(self, model: LoadedModel, options: Options, on_run: Callable[[], None]) -> None:
        """`on_run` restarts the time limit: checking one output can take many runs."""
        self.model, self.options, self._on_run = model, options, on_run
        self.is_large = self.is_random = False
        self.float64_failure: str | None = None
        self._wide: LoadedModel | None = None
        self._wide_devices = list(dict.fromkeys([model.device, torch.device("cpu")]))
        self._draws_on_device = model.device.type != "cpu"

    def draw(self, seed: int) -> Inputs:
        """Large inputs are drawn on the device if they can be: the CPU takes seconds for each."""
        self.trim()
        if self._draws_on_device:
            try:
                with self.model.device:
                    inputs = self._get_inputs(seed)
                if tensors.total_bytes(tensors.named_inputs(inputs)) >= LARGE_BYTES:
                    return self._converted(inputs)
            except MemoryError:
                raise  # Drawn on the CPU, they would still have to move to the device.
            except Exception:
                pass
            self._draws_on_device = False
        return self._converted(self._get_inputs(seed))

    def _get_inputs(self, seed: int) -> Inputs:
        tensors.seed_everything(seed)
        with memory.SizeGuard():
            inputs = source.require(self.model.problem, "get_inputs")()
        if not isinstance(inputs, list | tuple):
            raise TypeError(f"get_inputs() must return a list, not a {type(inputs).__name__}")
        return list(inputs)

    def _converted(self, inputs: Inputs) -> Inputs:
        dtype = self.options.dtype and getattr(torch, self.options.dtype)

        def convert(_: str, value: Tensor) -> Tensor:
            wanted = dtype if tensors.is_wide_float(value) else None
            return tensors.strided(value, value.stride(), self.model.device, wanted)

        return tensors.map_inputs(convert, inputs)

    def trim(self) -> None:
        if self.is_large:
            self.model.trim()

    def _before_run(self) -> None:
        self._on_run()
        self.trim()

    def run(self, inputs: Inputs) -> Outcome:
        self._before_run()
        outcome = self.model.run(inputs)
        self.model.free_inputs()
        self.is_random |= self.model.drew_random_numbers()
        nbytes = tensors.total_bytes(tensors.named_inputs(inputs) | outcome.outputs)
        self.is_large |= nbytes >= LARGE_BYTES
        return outcome

    def forget_model(self) -> None:
        """Call after changing the model's parameters."""
        self._wide = None

    def corrections(self, inputs: Inputs, expected: Outputs) -> dict[str, Tensor]:
        """What a run in float64 adds to each float output, and what it gives for the others.

        Kept in float32, such a difference is as precise as the float64 output at half its size.
        """
        corrections: dict[str, Tensor] = {}
        for rows, part in self._batch_slices(inputs, expected) or [(..., inputs)]:
            wide = self._in_float64(part, expected)
            for name, own in expected.items():
                if not (tensors.is_dense(own) and _fits(wide.get(name), own[rows])):
                    # The slices are of use only if all of them are there.
                    corrections.pop(name, None)
                    expected = {k: v for k, v in expected.items() if k != name}
                    continue
                is_float = own.is_floating_point() or own.is_complex()
                if name not in corrections:
                    narrow = torch.complex64 if own.is_complex() else torch.float32
                    corrections[name] = own.new_empty(own.shape, dtype=narrow if is_float else None)
                if is_float:
                    tensors.fill(corrections[name][rows], _correction, wide.pop(name), own[rows])
                else:
                    corrections[name][rows] = wide.pop(name)
        if self.is_large:
            self.forget_model()
        return corrections

    def _batch_slices(self, inputs: Inputs, expected: Outputs) -> list[tuple[Any, Inputs]]:
        """Cuts a large problem along its first axis, if each slice alone gives the same bits."""
        outputs = {name: value for name, value in expected.items() if tensors.is_dense(value)}
        sizes = {value.shape[:1] for value in outputs.values()}
        # An index into a sliced tensor could fail an assertion on the device, which is fatal.
        only_floats = all(map(tensors.is_continuous, tensors.named_inputs(inputs).values()))
        if not (self.is_large and only_floats and len(sizes) == 1 and (size := sizes.pop())):
            return []

        def sliced(rows: slice) -> Inputs:
            return tensors.map_inputs(lambda _, v: v[rows] if v.shape[:1] == size else v, inputs)

        def reproduces(rows: slice) -> bool:
            found = self.model.evaluate(tensors.copied(sliced(rows)), outputs)
            return all(tensors.identical(found[k], value[rows]) for k, value in outputs.items())

        step = math.ceil(size[0] / _BATCH_SLICES)
        with contextlib.suppress(Exception):
            slices = [slice(start, start + step) for start in range(0, size[0], step)]
            if all(map(reproduces, slices)):
                return [(rows, sliced(rows)) for rows in slices]
        return []

    def _in_float64(self, inputs: Inputs, updated: Collection[str]) -> Outputs:
        """On the device if it can, else on the CPU. Empty if the reference cannot run so at all."""

        def widen(_: str, value: Tensor) -> Tensor:
            dtype = torch.float64 if tensors.is_wide_float(value) else None
            return tensors.strided(value, value.stride(), self._wide_devices[0], dtype)

        while self._wide_devices:
            self._before_run()
            try:
                if self._wide is None:
                    self.model.reset_state()
                    model = copy.deepcopy(self.model.module).to(self._wide_devices[0])
                    _enter_float64(model)
                    self._wide = self.model.with_module(model, self._wide_devices[0])
                return self._wide.evaluate(tensors.map_inputs(widen, inputs), updated)
            except Exception as error:
                self._wide = None
                del self._wide_devices[0]
                if not self._wide_devices:
                    self.float64_failure = source.describe(error)[0]
        return {}

    def perturbed(self, inputs: Inputs, seed: int, updated: Collection[str]) -> Outputs:
        """The outputs for inputs that are off by about one rounding."""
        generator = torch.Generator(self.model.device).manual_seed(_NOISE_SEED + seed)

        def perturb(_: str, whole: Tensor) -> Tensor:
            if not tensors.is_continuous(whole):
                return tensors.strided(whole, whole.stride())
            step, low, high = torch.finfo(whole.dtype).eps, whole.amin(), whole.amax()
            if whole.dtype == torch.float32:
                # Arithmetic in float32 rounds at every step; in the half types it mostly does not.
                step = TF32_EPS if self.options.allow_tf32 else 4 * step

            def move(value: Tensor) -> Tensor:
                noise = torch.rand(value.shape, generator=generator, device=value.device) * 2 - 1
                moved = (value + value * noise * step).to(value.dtype)
                # Within the old range, which may be all that the reference accepts.
                return torch.where(moved.isfinite(), moved.clamp(low, high), value)

            return tensors.mapped(move, whole)

        self._before_run()
        return self.model.evaluate(tensors.map_inputs(perturb, inputs), updated)


class Baseline:
    """The reference's outputs for one set of inputs. The costly ones are computed on demand."""

    def __init__(self, reference: Reference, inputs: Inputs, timed_call: int | None = None) -> None:
        """Of a timed call, only the sample that its number picks is looked at."""
        self.inputs, self._reference, self._timed_call = inputs, reference, timed_call
        outcome = reference.run(inputs)
        self.changed, self.devices = set(outcome.changed), outcome.devices
        self.is_large, self.is_random = reference.is_large, reference.is_random
        self._whole = observed(outcome) if timed_call is None else outcome.outputs
        self._shapes = {k: v.shape for k, v in self._whole.items() if tensors.is_dense(v)}
        self.expected = {name: self._viewed(value) for name, value in self._whole.items()}

    def _viewed(self, value: Any) -> Any:
        return value if self._timed_call is None else tensors.sample(value, self._timed_call)

    def located(self, name: str, comparison: Comparison) -> Comparison:
        """Restates a comparison of samples with the indices of the whole output."""
        if self._timed_call is None or comparison.worst_index is None:
            return comparison
        shape = self._shapes[name]
        row, index = (
            tensors.index_in_whole(place, shape, self._timed_call)
            for place in ((*(comparison.worst_row or ()), 0), comparison.worst_index)
        )
        return dataclasses.replace(comparison, worst_row=row[:-1], worst_index=index)

    @functools.cached_property
    def _corrections(self) -> dict[str, Tensor]:
        whole, self._whole = self._whole, {}
        found = self._reference.corrections(self.inputs, whole)
        return {name: self._viewed(value) for name, value in found.items()}

    def correction(self, name: str) -> Tensor | None:
        """See `Reference.corrections`. None if there is no run in float64."""
        return self._corrections.get(name)

    def perturbed(self, name: str) -> Iterator[Tensor]:
        if any(map(tensors.is_continuous, tensors.named_inputs(self.inputs).values())):
            for seed in range(_PERTURBED_RUNS):
                value = self._viewed(self._reference.perturbed(self.inputs, seed, [name]).get(name))
                if _fits(value, self.expected[name]):
                    yield value.to(self.expected[name].device).contiguous()
                del value

    def free_outputs(self) -> None:
        """Makes room for other runs. Only `inputs` is of use afterwards."""
        self.expected, self._whole, self._corrections = {}, {}, {}
