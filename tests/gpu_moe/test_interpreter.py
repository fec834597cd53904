"""The Triton kernels, run by Triton's interpreter."""

import os

import pytest
import torch

from moekit.tools.verify.shared import triton_adapter
from tests.gpu_moe import suites

interpreter = pytest.importorskip("triton.runtime.interpreter")
pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="the kernels run on the GPU instead"
)


@pytest.fixture(autouse=True)
def _loop_bounds_from_tensors():
    triton_adapter.patch_loop_bounds(interpreter)


class TestTriton(suites.ExpertsSuite):
    backend = "triton"
    dtypes = (torch.float16,)  # The interpreter cannot multiply bf16.
    repeats = 1
