"""The Triton back end, compiled for cards that need not be here."""

import os
import subprocess
import sys

import pytest

from tests.gpu_experts import layers

pytest.importorskip("triton")
_SHARED_BYTES = 99 * 1024

# In a process of its own, since this one may have Triton's interpreter in place of its compiler.
_COMPILE = """
import re, sys, types
import torch, triton
from triton.backends.compiler import GPUTarget
from moekit.kernels.gpu_experts.triton import _forward, _tiles
from tests.gpu_experts import layers

def compile_only(kernel, programs, tensors, integers, constants, warps, stages, early=False):
    arguments = *tensors, *integers, *constants
    compiled = kernel.warmup(*arguments, grid=(1,), num_warps=warps, num_stages=stages)
    waits = re.findall(r"wgmma[.]wait_group\\S* (\\d+)", compiled.asm["ptx"])
    print(case, kernel.__name__, compiled.metadata.target.arch, compiled.metadata.shared, *waits)

_forward.launch = compile_only
_tiles.major_capability = lambda device: int(arch) // 10
for case in sys.argv[1:]:
    arch, stored, tokens, dtype = case.split(":")
    triton.runtime.driver.set_active(types.SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", int(arch), 32),
    ))
    problem = layers.random_problem(stored, "cpu", 1, 4160, 256)
    x, ids, weights = problem.inputs(int(tokens), 2, getattr(torch, dtype))
    _forward.forward(problem.layer._weights, x, ids, weights, torch.empty_like(x))
"""


def assert_compiles(cases, folder):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    command = [sys.executable, "-c", _COMPILE, *cases]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert {line.split()[0] for line in lines} == set(cases)
    for line in lines:
        case, kernel, arch, shared, *waits = line.split()
        assert case.startswith(f"{arch}:") and int(shared) <= _SHARED_BYTES, line
        # A wgmma that is left running may have its registers overwritten: see `_ptx.finished`.
        assert set(waits) <= {"0"}, line
        assert waits or (arch, kernel) != ("90", "tile_kernel"), line


def test_each_card_compiles_and_has_room(tmp_path):
    """sm_86 has no fp8 conversion, fp8 takes the most shared memory, and sm_90 has wgmma."""
    cases = ["86:fp8:1024:bfloat16", "89:int4:1:bfloat16", "120:q4_k:1:float16"]
    assert_compiles([*cases, "90:mxfp4:1024:bfloat16"], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [86, 89, 90, 120])
@pytest.mark.parametrize("stored", layers.STORED)
def test_every_format_compiles_and_has_room(arch, stored, tmp_path):
    assert_compiles([f"{arch}:{stored}:1:bfloat16", f"{arch}:{stored}:1024:float16"], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["fp8", "int4"])
def test_float32_has_room(stored, tmp_path):
    assert_compiles([f"86:{stored}:{tokens}:float32" for tokens in (1, 1024)], tmp_path)
