"""What a checkpoint's experts become on the GPU. `GpuExperts` runs on the CPU too, slowly."""

import copy
import re

import pytest
import torch

from moekit.golden.compare import EXACT, assert_close
from moekit.golden.cpu_moe import layer_tolerance
from moekit.kernels import CpuExperts, GpuExperts, load_model
from moekit.kernels.checkpoints import Gating, Geometry, StreamedLayer, unstack, warn_of_growth
from moekit.kernels.checkpoints._encodings import decode
from moekit.kernels.checkpoints._stored import read_header
from moekit.kernels.models import _checkpoint, pack_model
from moekit.kernels.models._module import PackedExperts
from tests import support
from tests.checkpoints import formats
from tests.models import tiny

CPU, ALL = torch.device("cpu"), range(tiny.EXPERTS)


def first_layer(folder, **options):
    return _checkpoint.open_checkpoint(folder, **options).layers[0]


def placed(layer, chosen=ALL, format=None):
    """Also checks the sizes that the layer foretold."""
    module = PackedExperts(layer, chosen, format, None, torch.float32, CPU)
    plain = sum(buffer.nbytes for buffer in module.buffers() if buffer.is_floating_point())
    on_gpu = layer.geometry.expert_nbytes(layer.gpu_format(format) or torch.float32)
    on_cpu = layer.geometry.expert_nbytes(layer.cpu_format(format))
    assert on_gpu * len(chosen) == (module.gpu_layer.nbytes if module.gpu_layer else plain)
    if module.cpu_layer:
        assert on_cpu * (tiny.EXPERTS - len(chosen)) == module.cpu_layer.nbytes
    return module


def call(tokens=5):
    generator = torch.Generator().manual_seed(0)
    weights, ids = torch.randn(tokens, tiny.EXPERTS, generator=generator).softmax(-1).topk(2)
    return torch.randn(tokens, 128, generator=generator), ids, weights


def assert_exact(module, reference):
    """The GPU's side computes in float32 here, so only a changed weight would show."""
    assert_close(module(*call()), tiny.experts_of(reference)[0](*call()), tiny.FLOAT32)


@pytest.mark.parametrize(
    ("format", "on_cpu", "on_gpu"),
    [
        (None, "int8", "fp32"),
        ("bf16", "bf16", "fp32"),
        ("int4", "int4", "int4"),
        ("fp8", "int8", "fp8"),
    ],
)
def test_floats_become_the_format(format, on_cpu, on_gpu):
    module = placed(first_layer(tiny.published("gpt_oss")), [6, 1, 4], format)
    assert module.extra_repr() == f"5 on the CPU as {on_cpu}, 3 on the GPU as {on_gpu}"
    wanted = tiny.experts_of(tiny.build("gpt_oss"))[0](*call())
    # e4m3 keeps three bits of each weight, which is twice as fine as int4.
    tolerance = layer_tolerance("int4" if format == "fp8" else on_cpu, against="original")
    assert_close(module(*call()), wanted, tolerance)


def test_an_fp8_checkpoint_keeps_its_values(tmp_path):
    reference, layer = formats.fp8("qwen3_moe", tmp_path), first_layer(tmp_path)
    assert [layer.gpu_format(f) for f in (None, "int4", "bf16")] == ["fp8", "fp8", None]
    assert_exact(module := placed(layer), reference)
    assert module.format == "fp8" and placed(layer, [2], "int4").format == "int4"


def test_fp8_in_smaller_blocks_is_converted(tmp_path):
    formats.fp8("qwen3_moe", tmp_path, block=32)
    layer = first_layer(tmp_path)
    assert [layer.gpu_format(f) for f in (None, "int4", "fp8")] == [None, "int4", "fp8"]
    assert placed(layer).gpu_layer is None


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("width", "interleaved", "per_tensor", "is_kept"),
    [
        (256, False, False, True),
        (192, False, False, False),
        (256, True, False, False),
        (192, True, True, True),
    ],
)
def test_fused_fp8_is_kept_unless_gate_and_up_share_blocks(
    width, interleaved, per_tensor, is_kept, transposed, tmp_path
):
    generator, tensors = torch.Generator().manual_seed(0), {}
    shapes = {"gate_up": (2 * width, 320), "down": (320, width)}
    for name, shape in shapes.items():
        sides = shape[::-1] if transposed else shape
        tensors[name] = torch.randn(2, *sides, generator=generator).to(torch.float8_e4m3fn)
        blocks = [] if per_tensor else [-(-side // 128) for side in sides]
        tensors[f"{name}_scale_inv"] = torch.rand(2, *blocks, generator=generator)
    tiny.write_tensors(tmp_path, tensors)
    weights = decode(read_header(tmp_path / "model.safetensors"), {}, tmp_path)
    stacks = [unstack(weights[name], 2, *shape, transposed) for name, shape in shapes.items()]
    geometry = Geometry("", 2, 320, width, Gating("silu", interleaved), transposed, False)
    layer = StreamedLayer(geometry, [], list(zip(*stacks, strict=True)))
    assert layer.gpu_format(None) == ("fp8" if is_kept else None)
    if is_kept:
        gate_up, down = (weights[name][1].read() for name in shapes)
        gate_up, down = (gate_up.T, down.T) if transposed else (gate_up, down)
        held = layer.pack_for_gpu([1], None, None, CPU).dequantize(0)
        assert all(map(torch.equal, held, (*geometry.gating.split(gate_up, 0), down)))


def test_mxfp4_keeps_its_values(tmp_path):
    reference, layer = formats.gpt_oss_mxfp4(tmp_path), first_layer(tmp_path)
    assert [layer.gpu_format(f) for f in (None, "fp8", "bf16")] == ["group4", "group4", None]
    assert_exact(placed(layer), reference)


@pytest.mark.parametrize(
    ("format", "on_gpu", "wanted"),
    [
        (None, ALL, ["24 bfloat16"]),
        (None, [1, 4], ["18 int8", "6 bfloat16"]),
        ("fp8", [1, 4], ["18 int8", "6 fp8"]),
        ("int8", [1, 4], ["24 int8"]),
        ("int4", ALL, []),
    ],
)
def test_the_warning_of_growth_names_what_each_side_holds(
    format, on_gpu, wanted, tmp_path, recwarn
):
    formats.gguf_file("mixtral", path := tmp_path / "model.gguf", ["Q5_0"] * 3)
    tiny.copy("mixtral", tmp_path)
    warn_of_growth([first_layer(path)], format, [on_gpu], torch.bfloat16)
    found = (re.match(r"(\d+) expert matrices .* become (\w+),", str(w.message)) for w in recwarn)
    assert [" ".join(match.groups()) for match in found if match] == wanted


def test_a_packed_folder_serves_both_sides(tmp_path):
    pack_model(tiny.published("gpt_oss"), tmp_path, "int4")
    layer = first_layer(tmp_path)
    split, whole = placed(layer, [1, 4, 7]), placed(layer, format="int8")
    assert split.gpu_format == whole.format == "int4" and split.cpu_layer.num_experts == 5
    assert_close(split(*call()), whole(*call()), layer_tolerance("int4"))
    assert_close(placed(layer, format="bf16")(*call()), whole(*call()), tiny.FLOAT32)
    with pytest.raises(ValueError, match="packed as int4 and is never quantised again"):
        placed(layer, format="fp8")


@pytest.mark.parametrize("name", [*(f"experts-0000{n}" for n in range(4)), "wide_layer"])
def test_version_1_opens(name):
    path = support.ROOT / f"tests/models/version_1/{name}.safetensors"
    held = GpuExperts.load(path, device="cpu").dequantize(0)
    assert all(map(torch.equal, held, CpuExperts.load(path).dequantize(0)))


def test_fp8_needs_a_gpu(tmp_path):
    with pytest.raises(ValueError, match=r"got 'fp8', which needs .*cuda"):
        load_model(tiny.published("mixtral"), "fp8")
    with pytest.raises(ValueError, match=r"got 'fp8', which needs .*cuda"):
        pack_model(tiny.published("mixtral"), tmp_path, "fp8")


def test_gradients_pass_through_a_layer_that_is_all_on_the_gpu(tmp_path):
    reference = tiny.experts_of(formats.gpt_oss_mxfp4(tmp_path))[0]
    gradients = []
    for module in placed(first_layer(tmp_path)), reference:
        x, ids, _ = call()
        weights = x.requires_grad_()[:, :2].softmax(1)
        gradients += torch.autograd.grad(module(x, ids, weights).square().sum(), x)
    assert_close(*gradients, tiny.FLOAT32)


def test_casting_or_copying_the_model_leaves_quantised_experts_as_they_are():
    module = placed(first_layer(tiny.published("mixtral")), format="fp8")
    assert_close(copy.deepcopy(module).half()(*call()), module(*call()), EXACT)
