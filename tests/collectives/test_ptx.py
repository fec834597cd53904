"""The codec's GPU kernel, compiled for cards that need not be here."""

import pytest

from tests import support

pytest.importorskip("triton")

# In a process of its own, since this one may have Triton's interpreter in place of its compiler.
_COMPILE = r"""
import re
from unittest import mock

import torch, triton
from triton.backends.compiler import GPUTarget
from moekit.kernels.collectives import _triton_codec as codec

for capability in (8, 9), (9, 0):
    with mock.patch("torch.cuda.get_device_capability", lambda _: capability):
        native = codec._has_native_casts.__wrapped__(torch.device("cuda"))
    constants = {"residual": None, "source": None, "CODE": 1, "MX": False, "OP": 0, "SOURCES": 0,
                 "ONE_ROW": True, "NATIVE": native, "TILE": 512, "RUN": 4}
    types = {"dense": "*fp32", "target": "*u8", "factor": "fp32"}
    signature = {name: "constexpr" if name in constants else types.get(name, "i32")
                 for name in codec._transcode.arg_names}
    source = triton.compiler.ASTSource(codec._transcode, signature, constants)
    target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
    ptx = triton.compile(source, target).asm["ptx"]
    print(*sorted(set(re.findall(r"cvt\S*\.(?:e4m3x2|f16|f16x2)\.f(?:32|16x2)", ptx))))
"""


def test_no_card_rounds_to_fp8_through_fp16(tmp_path):
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    (tmp_path / "compile_codec.py").write_text(_COMPILE)
    done = support.run_python(tmp_path / "compile_codec.py", env=environment)
    assert done.returncode == 0, done.stderr
    ada, hopper = done.stdout.splitlines()
    assert ada == "" and hopper == "cvt.rn.satfinite.e4m3x2.f32"
