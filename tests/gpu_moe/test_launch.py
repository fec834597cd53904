"""`launch` keeps compiled kernels under a key of its own, which must be as fine as Triton's."""

import collections
import itertools

import pytest
import torch

from moekit.kernels.gpu_moe.triton import launch

triton = pytest.importorskip("triton")


def test_calls_that_share_a_key_are_specialized_alike(monkeypatch):
    from triton._C.libtriton import native_specialize_impl
    from triton.backends.compiler import GPUTarget

    backend = triton.compiler.make_backend(GPUTarget("cuda", 90, 32))
    kernel = collections.defaultdict(lambda: lambda *arguments, **options: None)
    values = torch.zeros(300, dtype=torch.uint8)
    tensors = [None, values.view(torch.half), *(values[n:] for n in (0, 1, 8, 16, 32, 128))]
    integers = [*range(-1, 66), 2**31 - 16, 2**31, 2**32, -(2**31) - 16]
    seen = {}
    for tensor, integer in itertools.product(tensors, integers):
        monkeypatch.setattr(launch, "_COMPILED", {})
        launch.launch(kernel, 1, (values, tensor), (integer,), (), 4, 1)
        (key,) = launch._COMPILED
        kinds = [native_specialize_impl(backend, v, False, True, True) for v in (tensor, integer)]
        assert seen.setdefault(key, kinds) == kinds
