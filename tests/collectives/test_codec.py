"""The fused passes, bit for bit against the reference, on every CPU kernel and in Triton."""

import os

import pytest
import torch

from moekit.kernels.base.cpu import available_isas
from moekit.kernels.collectives import codec
from moekit.kernels.collectives.wire_formats import FORMATS, new_packets
from tests.collectives.codec_cases import CodecCases, check_round_trip, gaussian

ISA_OF_KERNEL = {"avx512": "avx512_vnni", "avx2": "avx2", "portable": "scalar"}


class TestCpu(CodecCases):
    @pytest.fixture(params=[k for k, isa in ISA_OF_KERNEL.items() if isa in available_isas()])
    def device(self, request, monkeypatch):
        monkeypatch.setenv("MOEKIT_ISA", ISA_OF_KERNEL[request.param])
        assert codec.cpu_kernel() == request.param
        return "cpu"


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
class TestTritonInterpreter(CodecCases):
    @pytest.fixture
    def device(self, monkeypatch):
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("the GPU runs these kernels")
        pytest.importorskip("triton")
        from moekit.kernels.collectives import _triton_codec

        monkeypatch.setattr(codec, "_run", _triton_codec.run)
        return "cpu"


def test_threads_share_rows_whose_ends_fall_inside_a_task(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    check_round_trip("cpu", "int8", gaussian(7 * 50_000 - 3, 0, torch.bfloat16), 7, 50_000)


def test_an_unknown_isa_is_refused(monkeypatch):
    monkeypatch.setenv("MOEKIT_ISA", "sse9")
    with pytest.raises(ValueError, match="MOEKIT_ISA must be one of"):
        codec.quantize(FORMATS["int8"], torch.ones(4), new_packets(1, 4, "cpu"), 4)
