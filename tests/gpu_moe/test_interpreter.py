"""The Triton kernels, run by Triton's interpreter."""

import os

import pytest
import torch

from tests.gpu_moe import suites

interpreter = pytest.importorskip("triton.runtime.interpreter")
pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="the kernels run on the GPU instead"
)


@pytest.fixture(autouse=True)
def _loop_bounds_from_tensors(monkeypatch):
    """Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses."""
    original = interpreter._patch_lang_tensor

    def patched(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda value: value.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patched)


class TestTriton(suites.ExpertsSuite):
    backend = "triton"
    dtypes = (torch.float16,)  # The interpreter cannot multiply bf16.
    repeats = 1
