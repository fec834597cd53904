"""Makes sure that the reference can be judged by, and finds the state that it carries."""

import contextlib
from collections.abc import Callable

from torch.utils import _pytree as pytree

from moekit.tools.verify.reference_process.reference import Baseline, Reference, observed
from moekit.tools.verify.reference_process.tolerance import Kind, check_output
from moekit.tools.verify.shared import snapshot, tensors
from moekit.tools.verify.shared.tensors import Inputs, Outputs, Refused


def count_non_finite(outputs: Outputs) -> int:
    floats = [v for v in outputs.values() if tensors.is_dense(v) and v.is_floating_point()]
    return sum(
        tensors.count(lambda v: ~(v if v.itemsize > 1 else v.float()).isfinite(), value)
        for value in floats
    )


def check_reference(
    reference: Reference, inputs: Inputs, draw: Callable[[], Inputs]
) -> tuple[list[str], list[str]]:
    """Raises Refused for a reference that is of no use. Makes it start each call in one state.

    Returns the attributes that hold its state, and those of them that a call leaves on the device.
    """
    model = reference.model
    initial = snapshot.Snapshot(model.module)
    first = Baseline(reference, inputs)
    dense = {k: v for k, v in first.expected.items() if tensors.is_dense(v) and v.numel()}
    if not dense:
        raise Refused("it returns no values to compare")
    if count_non_finite(dense) == sum(value.numel() for value in dense.values()):
        raise Refused("its output is all NaN or infinite")

    def has_settled(changed: list[str]) -> bool:
        """True if the first call only filled a cache, or left something for a reader to see."""
        after_one = snapshot.Snapshot(model.module, [k for k in changed if k in initial.saved])
        with contextlib.suppress(Exception):
            model.evaluate(draw())
            if not after_one.changed():
                again = observed(reference.run(inputs))
                return all(tensors.identical(again[k], value) for k, value in dense.items())
        return False

    carried = initial.changed()
    carried = initial.changed() if carried and not has_settled(carried) else []
    held = snapshot.attributes(model.module)
    on_device = [
        name
        for name in carried
        for leaf in pytree.tree_leaves(held.get(name))
        if tensors.is_dense(leaf) and leaf.device == model.device
    ]
    initial.restore(carried)
    model.carry_state(carried, on_device)

    again = observed(reference.run(inputs))
    for name, value in dense.items():
        if not tensors.identical(again[name], value) and not (
            check_output(name, again[name], first, Kind.GIVEN, reference.options).comparison
        ):
            raise Refused(f"its {name} differs between two calls with the same inputs")
    model.reset_state()
    return carried, on_device
