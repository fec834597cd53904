"""Calls the candidate on one set of inputs after another, and checks each call."""

import collections
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from moekit._machine import require_memory
from moekit.golden.compare import EXACT, compare
from moekit.tools.verify.candidate_process import CandidateProcess
from moekit.tools.verify.options import Job
from moekit.tools.verify.reference_process import conventions, diagnosis, variants
from moekit.tools.verify.reference_process.dependence import Dependence
from moekit.tools.verify.reference_process.reference import Baseline, Reference
from moekit.tools.verify.reference_process.self_check import check_reference, count_non_finite
from moekit.tools.verify.reference_process.tolerance import Finding, Kind, check_output, floor_for
from moekit.tools.verify.result import IGNORES_INPUTS, listed
from moekit.tools.verify.shared import state, tensors
from moekit.tools.verify.shared.model import Leaves, Outcome
from moekit.tools.verify.shared.tensors import Inputs, Outputs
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


def _on_host(values: state.State) -> state.State:
    """So that the candidate's device never holds two sets of parameters."""
    return {name: value.cpu() for name, value in values.items()}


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
        self._carried: list[str] = []
        self._dependence = Dependence(job.options)
        self._constants: state.State = {}
        self._informative: dict[str, bool] = {}
        self.notes: list[str] = []
        self.passed: list[str] = []
        self.worst: tuple[float, float] | None = None
        self.interpreted = False
        self.call_seconds = 0.0
        self.input_bytes = self.output_bytes = 0

    def draw(self) -> Inputs:
        self._begin("reference", "drawing inputs")
        self._draws += 1
        return self._reference.draw(self._options.seed * _SEEDS_PER_RUN + self._draws)

    def set_up(self) -> None:
        """Makes sure that the reference works, then loads the candidate with its parameters."""
        model, inputs = self._reference.model, self.draw()
        nbytes = tensors.total_bytes(tensors.named_inputs(inputs))
        require_memory(nbytes, "a second copy of the inputs", model.device)
        trained = [k for k, v in model.module.named_parameters() if v.requires_grad]
        differentiable = variants.continuous_names(inputs)
        if self._options.backward:
            model.differentiate(Leaves(differentiable, {name: name for name in trained}))
        self._begin("reference", "running")
        self._carried, on_device = check_reference(self._reference, inputs, self.draw)
        del inputs
        self._reference.trim()

        self._begin("candidate", "loading")
        self._candidate.call("load", "candidate")
        held = state.held_by(model.module)
        values = state.state_of(model.module) | {
            k: held[k].detach() for k in self._carried if k in held
        }
        match: state.Match = self._candidate.call("match_state", _on_host(values))
        names = match.names
        if self._options.vary_parameters:
            # A spare tensor may stand for an unmatched one, in a form that we cannot update.
            variable = names if match.spare else values
            varied = state.vary_constants(model.module, variable, self._options.seed)
            self._constants = {name: values[name].clone() for name in varied}
            model.load_state(varied)
        self._candidate.call("load_state", _on_host({names[k]: values[k] for k in names}))
        if self._carried:
            own = [
                [names.get(name, name) for name in group] for group in (self._carried, on_device)
            ]
            self._candidate.call("carry_state", *own)
            self.notes.append(
                f"the reference keeps state in {listed(self._carried)}; both sides start each "
                "call from the initial state, and the new state is not compared"
            )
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

    def check_inputs(self, fatal: Sequence[str]) -> None:
        for index in range(self._options.seeds):
            names = variants.continuous_names(self._check_given("given", reuse=index % 2 == 1))
        for variant in self._options.variants:
            if names and variant != "nudged":
                self._check_variant(variant, variant in fatal)

    def _check_given(self, trial: str, *, reuse: bool) -> Inputs:
        inputs = self.draw()
        self._begin("reference", "running")
        self._trial(trial, Baseline(self._reference, inputs), Kind.GIVEN, reuse=reuse)
        return inputs

    def _non_finite(self, variant: str) -> variants.NonFinite:
        def run(inputs: Inputs) -> float:
            self._begin("reference", f"running on the {variant} inputs")
            self._reference.trim()
            try:
                return count_non_finite(self._reference.model.evaluate(inputs))
            except Exception:
                try:
                    self._timer.synchronize()
                except RuntimeError:
                    raise FatalVariant(variant) from None
            return math.inf

        return run

    def _check_variant(self, variant: str, is_fatal: bool) -> None:
        inputs = (
            None if is_fatal else variants.make(variant, self.draw(), self._non_finite(variant))
        )
        if inputs is None:
            self.notes.append(f"no {variant} inputs: the reference fails or is not finite on them")
        else:
            kind = Kind.EXTREME if variant == "large" else Kind.VARIED
            self._trial(variant, Baseline(self._reference, inputs), kind, reuse=True)

    def check_for_cache(self, fatal: Sequence[str]) -> None:
        """A cache whose key misses a change gives a stale output. Any other does less on a hit."""
        inputs = self._check_given("late", reuse=False)
        nudge = "nudged" in self._options.variants and "nudged" not in fatal
        names = variants.continuous_names(inputs) if nudge else []
        savings: list[collections.Counter[str]] = []
        for index in range(max(_CACHE_PROBES, len(names))):
            trial, kind = "nudged", Kind.VARIED
            if names:
                chosen = [names[index % len(names)]]
                inputs = variants.make(trial, inputs, self._non_finite(trial), chosen) or []
            else:
                inputs = []
            if not inputs:
                trial, kind, inputs = "given", Kind.GIVEN, self.draw()
            baseline = Baseline(self._reference, inputs)
            first = self._trial(trial, baseline, kind, reuse=True, count=True)
            # One call that saves nothing clears the candidate.
            if index < _CACHE_PROBES and all(savings):
                second = self._trial("repeated", baseline, kind, reuse=True, count=True)
                savings.append(first - second)
            del baseline
        if savings[0] and all(saving == savings[0] for saving in savings):
            raise Wrong(
                f"it skips work ({', '.join(list(savings[0])[:4])}) on inputs that it has seen",
                "it caches results by the inputs' content",
            )

    def _trial(
        self, trial: str, baseline: Baseline, kind: Kind, **how: bool
    ) -> collections.Counter[str]:
        """Checks one call. Returns the operators that it ran, if `count` asks for them."""
        where = f"call {self._timed_calls + len(self.passed) + 1} ({trial} inputs)"
        self._begin("candidate", f"running {where}")
        self.input_bytes = tensors.total_bytes(tensors.named_inputs(baseline.inputs))
        self.output_bytes = tensors.total_bytes(baseline.expected)
        poison = 4 * self.output_bytes
        if baseline.is_large:
            # What the bound on memory leaves. Later calls get more if the candidate takes more.
            poison = min(poison, self.input_bytes + self.output_bytes * 3 // 2)
        self._reference.trim()
        start = time.monotonic()
        outcome: Outcome = self._candidate.call(
            "run", baseline.inputs, keep=True, poison=poison, **how
        )
        self.call_seconds = time.monotonic() - start
        if baseline.is_large:
            self._candidate.call("trim")
        self.interpreted |= outcome.interpreted

        self._begin("reference", f"checking {where}")
        for name, device in outcome.devices.items():
            if device != (wanted := baseline.devices.get(name, device)):
                raise Wrong(f"{name} is on {device}, expected {wanted}", output_name=name)
        originals = tensors.named_inputs(baseline.inputs)
        for name, value in outcome.changed.items():
            if name not in baseline.changed:
                raise Wrong(
                    f"it changed {name} in {where}: {compare(value, originals[name], EXACT)}",
                    "it works in place, or writes outside its output",
                    output_name=name,
                )
        updated = {
            k: outcome.changed.get(k, v) for k, v in originals.items() if k in baseline.expected
        }
        self._compare(outcome.outputs | updated, baseline, kind, trial, where)
        dense = {k: v for k, v in outcome.outputs.items() if tensors.is_dense(v)}
        self._previous = {name: tensors.condensed(value) for name, value in dense.items()}
        self._dependence.observe(baseline)
        self.passed.append(trial)
        return outcome.operators

    def check_samples(self, samples: Mapping[int, Outputs]) -> None:
        model = self._reference.model
        self._timed_calls += len(samples)
        for number, outputs in samples.items():
            self._begin("reference", "checking the timed calls")
            expected = {
                name: tensors.sample(value, number)
                for name, value in model.evaluate(model.pool.inputs(number)).items()
            }
            if outputs.keys() != expected.keys() or not all(
                self._is_near(value, expected[name]) for name, value in outputs.items()
            ):
                baseline = Baseline(self._reference, model.pool.inputs(number), number)
                self._compare(outputs, baseline, Kind.GIVEN, "late", f"timed call {number + 1}")
                del baseline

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
            is_noise = finding.tolerance is None
            self._informative[name] = not (is_noise or diagnosis.is_zero(expected))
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
        if self._carried and len(self.passed) == 1:
            cause += (
                f". The reference keeps state in {listed(self._carried)}; to be reset with it, "
                "the candidate's needs the same names or the same initial tensors"
            )
        if not self.passed:
            del expected
            baseline.free_outputs()
            cause = conventions.explain(
                self._reference, self._constants, name, actual, baseline.inputs, cause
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
        notes += [
            f"{name} {IGNORES_INPUTS}: the reference gave the same values for all that were tried, "
            "so a constant would pass"
            for name in self._dependence.constant_outputs()
        ]
        if weak := [name for name, informative in self._informative.items() if not informative]:
            notes.append(f"zero or mere rounding noise on every input: {', '.join(weak)}")
        if failure := self._reference.float64_failure:
            notes.append(
                f"the reference does not run in float64, so it is its own target ({failure})"
            )
        return notes
