"""The CUDA library's argument structs. This needs nvcc, but no GPU."""

import pytest

from moekit.kernels.gpu_decoder._cuda_ops import LIBRARY


@pytest.mark.skipif(not LIBRARY.path.exists(), reason="built without nvcc")
def test_python_and_cuda_agree_on_every_struct():
    assert LIBRARY.is_built()
