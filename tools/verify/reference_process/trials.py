"""Calls the candidate on one set of inputs after another, and checks each call."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from moekit.golden.compare import EXACT, compare
from moekit.tools.verify.candidate_process import CandidateProcess
from moekit.tools.verify.options import Job
from moekit.tools.verify.reference_process import diagnosis, variants
from moekit.tools.verify.reference_process.reference import Baseline, Reference
from moekit.tools.verify.reference_process.tolerance import Finding, Kind, check_output, floor_for
from moekit.tools.verify.shared import state, tensors
from moekit.tools.verify.shared.model import Leaves, Outcome, fresh_inputs
from moekit.tools.verify.shared.tensors import Inputs, Outputs, Refused
from moekit.tools.verify.shared.timer import Timer

_CACHE_PROBES = 3
_SEEDS_PER_RUN = 1_000_003


class Wrong(Exception):
    """Carries the fields of the Result."""

    def __init__(self, message: str, cause: str | None = None, **fields: Any) -> None:
        super().__init__(message)
        self.fields = {"cause": cause, **fields}


class FatalVariant(Exception):
    """The reference asserted on a variant, and took the device's context with it."""


def _count_non_finite(outputs: Outputs) -> int:
    floats = [v for v in outputs.values() if tensors.is_dense(v) and v.is_floating_point()]
    return sum(int((~(v if v.itemsize > 1 else v.float()).isfinite()).sum()) for v in floats)


class Trials:
    def __init__(
        self,
        job: Job,
        timer: Timer,
        reference: Reference,
        candidate: CandidateProcess,
        begin: Callable[[str, str], None],
    ) -> None:
        """`begin(side, doing)` restarts the time limit, and says which side runs next."""
        self._job, self._options, self._timer = job, job.options, timer
        self._reference, self._candidate, self._begin = reference, candidate, begin
        self._draws = self._timed_calls = 0
        self._previous: Outputs = {}
        self._unmatched: list[str] = []
        self._constants: state.State = {}
        self._informative: dict[str, bool] = {}
        self.notes: list[str] = []
        self.passed: list[str] = []
        self.worst: tuple[float, float] | None = None
        self.interpreted = False
        self.call_seconds = 0.0

    def draw(self) -> Inputs:
        self._begin("reference", "drawing inputs")
        self._draws += 1
        return self._reference.draw(self._options.seed * _SEEDS_PER_RUN + self._draws)

    def set_up(self) -> None:
        """Makes sure that the reference works, then loads the candidate with its parameters."""
        model, inputs = self._reference.model, self.draw()
        trained = [k for k, v in model.module.named_parameters() if v.requires_grad]
        differentiable = variants.continuous_names(inputs)
        if self._options.backward:
            model.differentiate(Leaves(differentiable, {name: name for name in trained}))
        self._check_reference(inputs)

        self._begin("candidate", "loading")
        self._candidate.call("load", "candidate")
        values = state.state_of(model.module)
        match: state.Match = self._candidate.call("match_state", values)
        names = match.names
        if self._options.vary_parameters:
            # A spare tensor may stand for an unmatched one, in a form that we cannot update.
            variable = names if match.spare else values
            varied = state.vary_constants(model.module, variable, self._options.seed)
            self._constants = {name: values[name].clone() for name in varied}
            model.load_state(varied)
        self._candidate.call("load_state", {own: values[name] for name, own in names.items()})
        self._unmatched = [k for k, v in values.items() if k not in names and v.is_floating_point()]
        if self._unmatched:
            self.notes.append(
                f"not copied, as the candidate has no counterpart: {', '.join(self._unmatched)}"
                + ("; their gradients are not checked" if self._options.backward else "")
            )
        if self._options.backward:
            shared = {name: names[name] for name in trained if name in names}
            model.differentiate(Leaves(differentiable, {name: name for name in shared}))
            shapes = {name: values[name].shape for name in shared}
            self._candidate.call("differentiate", Leaves(differentiable, shared, shapes))
        self._reference.forget_model()

    def _check_reference(self, inputs: Inputs) -> None:
        self._begin("reference", "running")
        first = Baseline(self._reference, inputs)
        dense = {k: v for k, v in first.expected.items() if tensors.is_dense(v) and v.numel()}
        if not dense:
            raise Refused("it returns no values to compare")
        if _count_non_finite(dense) == sum(value.numel() for value in dense.values()):
            raise Refused("its output is all NaN or infinite")
        again = Baseline(self._reference, inputs).expected
        for name, value in dense.items():
            if not tensors.identical(again[name], value) and not (
                check_output(name, again[name], first, Kind.GIVEN, self._options).comparison
            ):
                raise Refused(f"its {name} differs between two calls with the same inputs")

    def check_inputs(self, fatal: Sequence[str]) -> None:
        for index in range(self._options.seeds):
            given = self.check_given("given", reuse=index % 2 == 1)
        if variants.continuous_names(given.inputs):
            for variant in self._options.variants:
                if variant in variants.RECIPES:
                    self._check_variant(variant, variant in fatal)

    def check_given(self, trial: str, *, reuse: bool) -> Baseline:
        inputs = self.draw()
        self._begin("reference", "running")
        baseline = Baseline(self._reference, inputs)
        self._trial(trial, baseline, Kind.GIVEN, reuse=reuse)
        return baseline

    def _validator(self, variant: str, base: Inputs) -> Callable[[Inputs], bool]:
        allowed = _count_non_finite(self._reference.model.run(base).outputs)

        def is_valid(inputs: Inputs) -> bool:
            self._begin("reference", f"running on the {variant} inputs")
            with self._ignoring_errors(variant):
                return _count_non_finite(self._reference.model.run(inputs).outputs) <= allowed
            return False

        return is_valid

    @contextlib.contextmanager
    def _ignoring_errors(self, variant: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            try:
                self._timer.synchronize()
            except RuntimeError:
                raise FatalVariant(variant) from None

    def _check_variant(self, variant: str, is_fatal: bool) -> None:
        base = self.draw()
        inputs = None if is_fatal else variants.make(variant, base, self._validator(variant, base))
        if inputs is None:
            self.notes.append(f"no {variant} inputs: the reference fails or is not finite on them")
        else:
            kind = Kind.EXTREME if variant == "large" else Kind.VARIED
            self._trial(variant, Baseline(self._reference, inputs), kind, reuse=True)

    def check_for_cache(self, fatal: Sequence[str]) -> None:
        """A cache whose key misses a change gives a stale output. Any other does less on a hit."""
        inputs = self.check_given("late", reuse=False).inputs
        nudge = "nudged" in self._options.variants and "nudged" not in fatal
        names = variants.continuous_names(inputs) if nudge else []
        savings: list[collections.Counter[str]] = []
        for index in range(max(_CACHE_PROBES, len(names))):
            trial, kind, base = "nudged", Kind.VARIED, inputs
            if names:
                inputs = variants.apply(variants.nudged, base, [names[index % len(names)]])
            if not names or not self._validator("nudged", base)(inputs):
                trial, kind, inputs = "given", Kind.GIVEN, self.draw()
            baseline = Baseline(self._reference, inputs)
            first = self._trial(trial, baseline, kind, reuse=True, count=True)
            # One call that saves nothing clears the candidate.
            if index < _CACHE_PROBES and all(savings):
                second = self._trial("repeated", baseline, kind, reuse=True, count=True)
                savings.append(first.operators - second.operators)
        if savings[0] and all(saving == savings[0] for saving in savings):
            raise Wrong(
                f"it skips work ({', '.join(list(savings[0])[:4])}) on inputs that it has seen",
                "it caches results by the inputs' content",
            )

    def _trial(self, trial: str, baseline: Baseline, kind: Kind, **how: bool) -> Outcome:
        where = f"call {self._timed_calls + len(self.passed) + 1} ({trial} inputs)"
        self._begin("candidate", f"running {where}")
        nbytes = sum(v.nbytes for v in baseline.expected.values() if tensors.is_dense(v))
        start = time.monotonic()
        outcome: Outcome = self._candidate.call("run", baseline.inputs, poison=4 * nbytes, **how)
        self.call_seconds = time.monotonic() - start
        self.interpreted |= outcome.interpreted

        self._begin("reference", f"checking {where}")
        for name, device in outcome.devices.items():
            if device != (wanted := baseline.outcome.devices.get(name, device)):
                raise Wrong(f"{name} is on {device}, expected {wanted}", output_name=name)
        originals = tensors.named_inputs(baseline.inputs)
        for name, value in outcome.changed.items():
            if name not in baseline.outcome.changed:
                raise Wrong(
                    f"it changed {name} in {where}: {compare(value, originals[name], EXACT)}",
                    "it works in place, or writes outside its output",
                    output_name=name,
                )
        updated = {
            k: outcome.changed.get(k, v) for k, v in originals.items() if k in baseline.expected
        }
        self._compare(outcome.outputs | updated, baseline, kind, trial, where)
        self._previous = outcome.outputs
        self.passed.append(trial)
        return outcome

    def check_samples(self, pool: Sequence[Inputs], samples: Mapping[int, Outputs]) -> None:
        self._timed_calls += len(samples)
        for number, outputs in samples.items():
            self._begin("reference", "checking the timed calls")
            baseline = Baseline(self._reference, fresh_inputs(pool, number), number)
            if outputs.keys() != baseline.expected.keys() or not all(
                self._is_near(value, baseline.expected[name]) for name, value in outputs.items()
            ):
                where = f"timed call {number + 1}"
                self._compare(outputs, baseline, Kind.GIVEN, "late", where)

    def _is_near(self, actual: Any, expected: Any) -> bool:
        """Spares most timed calls a run in float64."""
        if not (tensors.is_dense(actual) and tensors.is_dense(expected)):
            return False
        return compare(actual, expected, floor_for(expected, self._options)).ok

    def _compare(
        self, outputs: Outputs, baseline: Baseline, kind: Kind, trial: str, where: str
    ) -> None:
        if outputs.keys() != baseline.expected.keys():
            raise Wrong(
                f"it returned {', '.join(outputs) or 'nothing'} in {where}, "
                f"but the reference {', '.join(baseline.expected)}",
                "its outputs are nested in another way",
            )
        for name, expected in baseline.expected.items():
            actual = outputs[name]
            if not (tensors.is_dense(actual) and tensors.is_dense(expected)):
                if type(actual) is not type(expected) or actual != expected:
                    got, wanted = (
                        "a tensor" if tensors.is_dense(v) else repr(v) for v in (actual, expected)
                    )
                    raise Wrong(f"{name} is {got} in {where}, expected {wanted}", output_name=name)
                continue
            actual = actual.to(expected.device)
            finding = check_output(name, actual, baseline, kind, self._options)
            if not finding.comparison:
                raise self._wrong(name, actual, baseline, finding, trial, where)
            self._tally(name, expected, finding, kind)

    def _tally(self, name: str, expected: Tensor, finding: Finding, kind: Kind) -> None:
        if expected.numel() and not self._informative.get(name):
            self._informative[name] = finding.tolerance is not None and bool((expected != 0).any())
        if finding.tolerance is not None and kind is Kind.GIVEN:
            errors = (finding.comparison.row_error, finding.tolerance.row)
            self.worst = max(self.worst or errors, errors)

    def _wrong(
        self,
        name: str,
        actual: Tensor,
        baseline: Baseline,
        finding: Finding,
        trial: str,
        where: str,
    ) -> Wrong:
        comparison, expected = baseline.located(name, finding.comparison), baseline.expected[name]
        inputs = tensors.named_inputs(baseline.inputs).values()
        previous = self._previous.get(name)
        context = diagnosis.Context(self._job, trial, inputs, previous, self._unmatched)
        cause = diagnosis.likely_cause(actual, expected, finding, context)
        if self._constants and not self.passed:
            self._reference.model.load_state(self._constants)
            self._reference.forget_model()
            initial = Baseline(self._reference, baseline.inputs)
            if check_output(name, actual, initial, Kind.GIVEN, self._options).comparison:
                cause = (
                    "it is right only for the initial ones and zeros of "
                    f"{', '.join(list(self._constants)[:4])}: it ignores them, or reads them in "
                    "__init__, before the state dict is loaded (--novary_parameters keeps them)"
                )
        values = {
            "actual_value": comparison.actual_value,
            "reference_value": comparison.reference_value,
        }
        return Wrong(
            f"{name} in {where}: {comparison}",
            cause,
            output_name=name,
            worst_index=comparison.worst_index,
            row_error=comparison.row_error,
            row_tolerance=finding.tolerance.row if finding.tolerance else None,
            **{k: str(v) if isinstance(v, complex) else v for k, v in values.items()},
        )

    def summary(self) -> str:
        counts = collections.Counter(self.passed)
        kinds = ", ".join(f"{n} {trial}" if n > 1 else trial for trial, n in counts.items())
        text = f"{len(self.passed)} calls checked in full ({kinds})"
        if self.worst is not None:
            text += "; worst row error on the given inputs {:.2g}, tolerance {:.2g}".format(
                *self.worst
            )
        return text

    def caveats(self) -> list[str]:
        notes = list(self.notes)
        if weak := [name for name, informative in self._informative.items() if not informative]:
            notes.append(f"zero or mere rounding noise on every input: {', '.join(weak)}")
        if failure := self._reference.float64_failure:
            notes.append(
                f"the reference does not run in float64, so it is its own target ({failure})"
            )
        return notes
