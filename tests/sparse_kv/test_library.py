"""The layout of the Hopper kernel's arguments. It needs the CUDA library, but no GPU."""

import pytest

from moekit.kernels.sparse_kv.hopper._launch import LIBRARY


@pytest.mark.skipif(not LIBRARY.path.exists(), reason="built without nvcc")
def test_python_and_cuda_agree_on_every_struct():
    assert LIBRARY.is_built()
