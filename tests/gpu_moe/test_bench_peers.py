"""What the adapters of the GPU's peers do themselves. The benchmark checks the peers' results."""

import os

import pytest
import torch

from moekit.bench.harness.runner import Unavailable
from moekit.bench.peers import gpu_engine, torch_moe, vllm_files
from moekit.bench.shapes import Shape

IDS = torch.tensor([[3, 0], [0, 1], [3, 0]])


@pytest.mark.parametrize(
    ("keep_empty", "slots", "experts"),
    [
        (False, [1, 2, 5, 6, 3, 6, 0, 4], [0, 0, 1, 3]),
        (True, [1, 2, 5, 6, 3, 6, 6, 6, 0, 4], [0, 0, 1, 2, 3]),
    ],
)
def test_each_experts_slots_fill_whole_tiles(keep_empty, slots, experts):
    order = gpu_engine.sort(IDS, 4, 2, keep_empty=keep_empty)
    assert (order.slots.tolist(), order.experts.tolist()) == (slots, experts)
    assert order.slots[order.rows].tolist() == list(range(6))
    assert order.total.tolist() == [len(slots)]


def test_fp8_weights_are_padded_and_repeated():
    torch.manual_seed(0)
    source = gpu_engine.Source(
        Shape(5, 2, 130, 20), torch.randn(2, 40, 130), torch.randn(2, 130, 20)
    )
    values, scales = source.fp8.gate_up
    assert (values.shape, scales.shape) == ((5, 256, 256), (5, 2, 2))
    up = values[3, 128:148, :128].float() * scales[3, 1, 0]
    assert torch.equal(up, source.fp8.dequantized[0][1, 20:, :128])
    torch.testing.assert_close(up, source.gate_up[1, 20:, :128], rtol=2**-4, atol=1e-4)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs the interpreter")
def test_the_steps_around_the_products_make_a_layer():
    triton_rows = pytest.importorskip("moekit.bench.peers.triton_rows")
    torch.manual_seed(0)
    x, weights = torch.randn(3, 20), torch.rand(3, 2)
    gate_up, down = torch.randn(4, 2 * 130, 20) / 4, torch.randn(4, 20, 130) / 8
    order = gpu_engine.sort(IDS, 4, 2)
    experts = order.experts.repeat_interleave(2)
    pre = torch.einsum("rnk,rk->rn", gate_up[experts], x[order.slots.clamp(max=5) // 2])
    middle = torch.full((len(pre), 130), torch.nan)
    triton_rows.activate(pre.contiguous(), middle, 6, rows=order.rows)
    terms = torch.einsum("rnk,rk->rn", down[experts], middle).contiguous()
    y = triton_rows.combine(terms, weights, torch.empty_like(x), order.rows)
    torch.testing.assert_close(y, torch_moe.masked(x, gate_up, down, IDS, weights))


def test_definitions_are_loaded_without_their_files_imports(tmp_path):
    (tmp_path / "file.py").write_text("import vllm.absent\ndef times(x):\n    return x * factor\n")
    package = vllm_files.find(str(tmp_path))
    assert vllm_files.definitions(package, "file.py", ["times"], factor=3).times(2) == 6
    with pytest.raises(Unavailable, match="does not define other"):
        vllm_files.definitions(package, "file.py", ["other"])
    with pytest.raises(Unavailable, match=r"has no absent\.py"):
        vllm_files.module(package, "absent.py")
    with pytest.raises(Unavailable, match="not installed"):
        vllm_files.version(None)
