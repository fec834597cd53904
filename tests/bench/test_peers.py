"""Each adapter computes the layer. Those whose library is absent are skipped."""

import pytest

from moekit import _machine
from moekit.bench.cpu_moe.check import Checker
from moekit.bench.harness.runner import Unavailable
from moekit.bench.harness.workload import LayerWeights, Workload
from moekit.bench.peers import ggml, kt_kernel, torch_loop
from moekit.bench.peers.engine import Setup
from moekit.bench.shapes import Shape
from moekit.kernels.formats import FLOAT_PACKED_FORMATS

SHAPE = Shape(4, 2, 512, 256)
WORKLOAD = Workload("w", [LayerWeights.synthetic(SHAPE, seed) for seed in (0, 1)])


@pytest.mark.parametrize("format", FLOAT_PACKED_FORMATS)
@pytest.mark.parametrize("peer", [torch_loop, ggml, kt_kernel], ids=lambda peer: peer.__name__)
def test_a_peer_passes_the_check(peer, format):
    try:
        variants = peer.variants(Setup(WORKLOAD.layers, format, [1], 16))
    except Unavailable as error:
        pytest.skip(str(error))
    checker = Checker(WORKLOAD, format)
    for name, build in variants.items():
        engine = build()
        for tokens in (1, 16):
            verdict = checker.check(engine, 1, WORKLOAD.batches(tokens, "uniform")[0][0])
            assert verdict.problem is None, name


def test_a_missing_build_names_its_command(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(Unavailable, match="moekit bench build_ggml --target=native"):
        ggml.library.__wrapped__()


def test_a_peer_that_does_not_fit_says_what_it_needs(monkeypatch):
    monkeypatch.setattr(_machine, "available_memory", lambda: 10**6)
    build = torch_loop.variants(Setup(WORKLOAD.layers, "int8", [1], 1))["bfloat16"]
    with pytest.raises(Unavailable, match=r"^needs 6\.9 MB of memory, and 1\.0 MB is"):
        build()
