"""The CUDA library's argument structs. They need the library, but no GPU."""

import pytest

from moekit.kernels.gpu_experts.cuda import _hopper, _library


@pytest.mark.skipif(not _library.PATH.exists(), reason="built without nvcc")
@pytest.mark.parametrize("library", [_library.LIBRARY, _hopper.LIBRARY], ids=["cuda", "hopper"])
def test_python_and_cuda_agree_on_every_struct(library):
    assert library.is_built()
