"""Finds out whether a wrong candidate matches the reference as other tools would run that."""

import contextlib

from torch import Tensor

from moekit.tools.verify.reference_process.reference import Baseline, Reference
from moekit.tools.verify.reference_process.tolerance import Kind, check_output
from moekit.tools.verify.result import listed
from moekit.tools.verify.shared import tensors
from moekit.tools.verify.shared.snapshot import Snapshot
from moekit.tools.verify.shared.state import State
from moekit.tools.verify.shared.tensors import Inputs

_ONLY_IN_TRAINING_MODE = (
    "it matches the reference in training mode, as when a batch norm uses the batch's statistics. "
    "KernelBench runs models so, and --train_mode does the same"
)
_ONLY_IN_EVAL_MODE = "it matches the reference in eval mode, which is used without --train_mode"


def explain(
    reference: Reference, constants: State, name: str, actual: Tensor, inputs: Inputs, cause: str
) -> str:
    """Returns a better cause than `cause` if there is one. It leaves the reference altered."""
    model, train_mode = reference.model, reference.options.train_mode

    def matches() -> bool:
        reference.forget_model()
        with contextlib.suppress(Exception):
            baseline = Baseline(reference, inputs)
            return check_output(name, actual, baseline, Kind.GIVEN, reference.options).comparison.ok
        return False

    def output() -> Tensor | None:
        with contextlib.suppress(Exception):
            return tensors.condensed(model.evaluate(tensors.copied(inputs))[name])
        return None

    own = output()
    model.reset_state()
    before = Snapshot(model.module)
    model.module.train(not train_mode)
    other = output()
    if own is not None and other is not None and not tensors.identical(own, other):
        if matches():
            return _ONLY_IN_EVAL_MODE if train_mode else _ONLY_IN_TRAINING_MODE
        if not train_mode:
            cause += ". If it was written for training mode, pass --train_mode"
    before.restore(before.changed())
    model.module.train(train_mode)
    if constants:
        model.load_state(constants)
        if matches():
            return (
                f"it is right only for the initial ones and zeros of {listed(constants)}"
                ": it ignores them, or reads them in __init__, before the state dict is loaded "
                "(--novary_parameters keeps them)"
            )
    return cause
