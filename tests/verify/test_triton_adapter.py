"""Fails when Triton changes the internals that the verifier patches."""

import inspect
import pkgutil

import pytest

from tests import support

pytest.importorskip("triton")

INTERNALS = {
    "autotuner:Autotuner._bench": "self args config meta",
    "interpreter:GridExecutor.__call__": "self args_dev kwargs",
    "interpreter:InterpreterBuilder.binary_op": "self lhs rhs op",
    "interpreter:InterpreterBuilder.cast_impl": "self src dst_type",
    "interpreter:InterpreterBuilder.create_dot": "self a b d input_precision max_num_imprecise_acc",
    "interpreter:TensorHandle": "data dtype attr",
    "interpreter:_LangPatchScope.set_attr": "self obj name value",
    "interpreter:_patch_lang_tensor": "tensor scope",
}


@pytest.mark.parametrize("name", INTERNALS)
def test_internals_take_the_arguments_that_the_patches_expect(name):
    internal = pkgutil.resolve_name(f"triton.runtime.{name}")
    assert list(inspect.signature(internal).parameters) == INTERNALS[name].split()


def test_every_patch_applies():
    # In a process of its own, because the patches cannot be undone.
    done = support.run_python(
        "-c",
        "from triton.runtime import interpreter\n"
        "from moekit.tools.verify.shared import triton_adapter as adapter\n"
        "adapter.patch_loop_bounds(interpreter)\n"
        "adapter._patch_bfloat16(interpreter)\n"
        "adapter._patch_libdevice(interpreter)\n",
    )
    assert done.returncode == 0, done.stderr
