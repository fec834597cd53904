"""Every kind of checkpoint is read, and a packed one written, without importing transformers."""

import safetensors.torch

from moekit.golden.compare import EXACT, assert_close
from tests import support
from tests.checkpoints import formats

CHILD = """
import pathlib, sys
import safetensors.torch
from moekit.kernels import checkpoints

folder = pathlib.Path(sys.argv[1])
files = checkpoints.Files.find(str(folder), None)
weights, _ = files.read_safetensors()

gguf = checkpoints.open_gguf(files, "model.gguf")
(norm,) = gguf.dense(files.read_config()[0], ["model.norm.weight"]).values()
gating = checkpoints.Gating("silu", interleaved=False)
geometry = checkpoints.Geometry("model.layers.1.mlp.experts", 8, 128, 64, gating, False, False)
layer = checkpoints.StreamedLayer(geometry, [], gguf.experts(geometry)).pack(range(8), None, None)
checkpoints.write_packed(folder / "packed", files, [layer], [("norm", norm.read())])

packed = checkpoints.PackedFolder(checkpoints.Files.find(str(folder / "packed"), None), 1)
((_, _, down),) = packed.layer(0, geometry, []).read([5])
fp8 = weights["model.layers.1.mlp.experts.5.down_proj.weight"].read()
found = {"fp8": fp8, "q4_0": down.contiguous(), "norm": packed.dense["norm"].read()}
safetensors.torch.save_file(found, folder / "found.safetensors")
assert "transformers" not in sys.modules
"""


def test_a_child_process_reads_them_all(tmp_path):
    fp8 = formats.fp8("qwen3_moe", tmp_path).model
    q4_0 = formats.gguf_file("qwen3_moe", tmp_path / "model.gguf").model
    result = support.run_python("-c", CHILD, tmp_path)
    assert result.returncode == 0, result.stderr
    found = safetensors.torch.load_file(tmp_path / "found.safetensors")
    assert_close(found["fp8"], fp8.layers[1].mlp.experts.down_proj[5], EXACT)
    assert_close(found["q4_0"], q4_0.layers[1].mlp.experts.down_proj[5], EXACT)
    assert_close(found["norm"], q4_0.norm.weight, EXACT)
