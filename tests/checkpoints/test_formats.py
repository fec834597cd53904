"""Quantised checkpoints, against the values that each format's own library decodes."""

import pytest
import torch

from moekit.golden.compare import EXACT, assert_close
from moekit.kernels import load_model
from moekit.kernels.checkpoints import _encodings, _stored
from moekit.kernels.models import pack_model
from tests.checkpoints import formats
from tests.models import tiny

# The K types have blocks of 256 columns.
BLOCK_SIZES = {"hidden_size": 256, "intermediate_size": 256}


def assert_runs_unchanged(model, reference, format="group4"):
    tiny.assert_stored_unchanged(model, reference, format)
    # Only the activations are rounded, as in int8.
    tiny.assert_matches(model, reference, "int8", against="dequantized")


def assert_converted(reference, *arguments, **options):
    assert tiny.formats_of(load_model(*arguments, **options)) == {"int8"}
    tiny.assert_matches(load_model(*arguments, format="bf16", **options), reference, "bf16")


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_moe"])
def test_fp8_blocks(family, tmp_path):
    assert_converted(formats.fp8(family, tmp_path), tmp_path)


@pytest.mark.parametrize("with_nan", [False, True])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_fp8_value_in_a_fused_stack(dtype, with_nan, tmp_path, monkeypatch):
    monkeypatch.setattr(_encodings, "_CACHED_VALUES", 3 * 256)
    values = torch.arange(256, dtype=torch.uint8).repeat(2, 130, 1).view(dtype)
    values = values if with_nan else values.float().nan_to_num().to(dtype)
    scales = torch.arange(1.0, 9.0).view(2, 2, 2)
    tiny.write_tensors(tmp_path, {"down_proj": values, "down_proj_scale_inv": scales})
    (weight,) = _encodings.decode(_stored.read_folder(tmp_path), {}, tmp_path).values()
    wanted = values.float() * torch.kron(scales, torch.ones(1, 128, 128))[:, :130]
    assert_close(weight.read(), wanted, EXACT)
    assert_close(weight[1].read_for_packing(), wanted[1].bfloat16(), EXACT)


def test_fp8_with_many_blocks_and_short_last_ones(tmp_path):
    assert_converted(formats.fp8("mixtral", tmp_path, block=40), tmp_path)


@pytest.mark.parametrize("format", [None, "int8", "int4"])
def test_gpt_oss_mxfp4_is_never_quantised_again(format, tmp_path):
    reference = formats.gpt_oss_mxfp4(tmp_path)
    assert_runs_unchanged(load_model(tmp_path, format=format), reference)


def test_gpt_oss_mxfp4_expands_to_bf16(tmp_path):
    reference = formats.gpt_oss_mxfp4(tmp_path)
    model = load_model(tmp_path, format="bf16")
    assert tiny.formats_of(model) == {"bf16"}
    tiny.assert_matches(model, reference, "bf16")


@pytest.mark.parametrize(
    "options",
    [
        {"num_bits": 4, "group_size": 32},  # Kimi-K2.
        {"num_bits": 4, "group_size": 64, "scales": torch.float16},
        {"num_bits": 4, "strategy": "channel"},
        {"format": "mxfp4-pack-quantized", **formats.MXFP4},
    ],
)
def test_compressed_tensors_groups_run_unchanged(options, tmp_path):
    reference = formats.compressed_tensors("deepseek_v3", tmp_path, **options)
    assert_runs_unchanged(load_model(tmp_path), reference)


@pytest.mark.parametrize(
    "options",
    [
        {"num_bits": 4, "group_size": 16},
        {"num_bits": 4, "group_size": 32, "scales": torch.float32},
        {"num_bits": 8, "group_size": 32},
        {"num_bits": 8, "strategy": "channel", "format": "int-quantized"},
        {"num_bits": 8, "type": "float", "strategy": "channel", "format": "float-quantized"},
    ],
)
def test_other_compressed_tensors_become_int8(options, tmp_path):
    assert_converted(formats.compressed_tensors("mixtral", tmp_path, **options), tmp_path)


@pytest.mark.parametrize("scales", [torch.bfloat16, torch.float16])
def test_compressed_tensors_with_zero_points_run_unchanged(scales, tmp_path):
    options = {"num_bits": 4, "group_size": 32, "symmetric": False, "scales": scales}
    reference = formats.compressed_tensors("mixtral", tmp_path, **options)
    assert_runs_unchanged(load_model(tmp_path), reference, "group4_zero")


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}


@pytest.mark.parametrize(
    ("sample", "settings", "format"),
    [
        ("gptq", GPTQ, "group4_zero"),
        ("gptq", GPTQ | {"sym": True}, "group4_zero"),  # The stored zero points win.
        ("gptq_symmetric", GPTQ | {"sym": True}, "group4"),
        ("gptq_v2", GPTQ | {"checkpoint_format": "gptq_v2"}, "group4_zero"),
        ("awq", AWQ, "group4_zero"),
    ],
)
def test_gptq_and_awq_run_unchanged(sample, settings, format, tmp_path):
    reference = formats.from_sample(sample, tmp_path, settings)
    assert_runs_unchanged(load_model(tmp_path), reference, format)


def test_gptq_in_activation_order_is_converted(tmp_path):
    reference = formats.from_sample("gptq", tmp_path, GPTQ)
    tensors = tiny.read_tensors(tmp_path)
    for name in [name.removesuffix("scales") for name in tensors if name.endswith(".scales")]:
        groups = len(tensors[f"{name}scales"])
        tensors[f"{name}g_idx"] = (torch.arange(64 * groups, dtype=torch.int32) // 64).flip(0)
        tensors |= {name + part: tensors[name + part].flip(0) for part in ("scales", "qzeros")}
    tiny.write_tensors(tmp_path, tensors)
    with pytest.warns(UserWarning, match="32 expert matrices in int4 in reordered groups of 64"):
        model = load_model(tmp_path)
    assert tiny.formats_of(model) == {"int8+group4_zero"}  # Down has only one group.
    tiny.assert_matches(model, reference, "int8")


@pytest.mark.parametrize(
    ("sample", "settings", "other", "problem"),
    [
        ("gptq", GPTQ, {"checkpoint_format": "marlin"}, "'marlin' layout"),
        ("gptq", GPTQ, {"quant_method": "awq"}, "has shape"),
        ("gptq", GPTQ, {"quant_method": "fp8"}, "neither gptq nor awq"),
        ("awq", AWQ, {"version": "gemv"}, "'gemv' layout"),
        ("awq", AWQ, {"quant_method": "gptq", "version": None}, "has shape"),
    ],
)
def test_other_integer_layouts_are_refused(sample, settings, other, problem, tmp_path):
    tensors = _stored.read_header(formats.SAMPLES / f"{sample}.safetensors")
    with pytest.raises(ValueError, match=f"qweight .*{problem}"):
        _encodings.decode(tensors, settings | other, tmp_path)


@pytest.mark.parametrize("settings", [{"quant_method": "modelopt"}, {"quant_algo": "NVFP4"}, {}])
def test_nvfp4_from_modelopt(settings, tmp_path):
    reference = formats.from_sample("modelopt", tmp_path, settings)
    with pytest.warns(UserWarning, match="48 .* NVFP4 .* from 0.2 MB to 0.4 MB") as seen:
        assert_converted(reference, tmp_path)
    assert len(seen) == 1


def test_nvfp4_from_compressed_tensors(tmp_path):
    format, scales = "nvfp4-pack-quantized", torch.float32
    reference = formats.compressed_tensors("qwen3_moe", tmp_path, format, scales, **formats.NVFP4)
    assert_converted(reference, tmp_path)


@pytest.mark.parametrize("part", ["weight_scale", "weight_scale_2"])
def test_nvfp4_needs_both_scales(part, tmp_path):
    tensors = _stored.read_header(formats.SAMPLES / "modelopt.safetensors")
    del tensors[f"64.{part}"]
    with pytest.raises(ValueError, match=r"64\.weight.* missing"):
        _encodings.decode(tensors, {}, tmp_path)


def test_compressed_tensors_with_reordered_groups(tmp_path):
    reference = formats.compressed_tensors("qwen3_moe", tmp_path)
    tensors = tiny.read_tensors(tmp_path)
    name = "model.layers.0.mlp.experts.3.up_proj.weight"
    tensors[f"{name}_scale"] = tensors[f"{name}_scale"].flip(1)
    tensors[f"{name}_g_idx"] = (torch.arange(128, dtype=torch.int32) // 32).flip(0)
    tiny.write_tensors(tmp_path, tensors)
    model = load_model(tmp_path)
    assert [module.cpu_layer.format for module in tiny.experts_of(model)] == [
        "int8+group4",
        "group4",
    ]
    tiny.assert_matches(load_model(tmp_path, format="bf16"), reference, "bf16")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_whole_gguf_model_needs_only_its_config(family, tmp_path):
    kind = "MXFP4" if family == "gpt_oss" else "Q4_0"
    reference = formats.gguf_file(family, tmp_path / "model.gguf", [kind] * 3)
    (tiny.copy(family, tmp_path) / "model.safetensors").unlink()
    assert_runs_unchanged(load_model(tmp_path / "model.gguf"), reference)


@pytest.mark.parametrize("kinds", [["Q8_0"] * 3, ["Q4_0", "Q4_1", "Q5_0"], ["F16", "BF16", "F32"]])
def test_other_gguf_experts_become_int8(kinds, tmp_path):
    path = tmp_path / "experts.gguf"
    reference = formats.gguf_file("qwen3_moe", path, kinds, experts_only=True)
    assert_converted(reference, tiny.published("qwen3_moe"), gguf_file=path)


@pytest.mark.parametrize(
    ("kinds", "format"),
    [
        (["Q4_1"] * 3, "group4_offset"),
        (["IQ4_NL"] * 3, "group4_wide"),
        (["Q4_K"] * 3, "group4_k"),
        (["Q4_0", "Q4_0", "Q4_1"], "group4+group4_offset"),
        (["Q4_0", "Q4_0", "MXFP4"], "group4+group4"),
    ],
)
def test_four_bit_gguf_types_run_unchanged(kinds, format, tmp_path):
    reference = formats.gguf_file("mixtral", tmp_path / "model.gguf", kinds, sizes=BLOCK_SIZES)
    assert_runs_unchanged(load_model(tmp_path / "model.gguf"), reference, format)


def test_q4_k_m_keeps_gate_and_up_and_packs(tmp_path):
    path, packed = tmp_path / "model.gguf", tmp_path / "packed"
    reference = formats.gguf_file("mixtral", path, ["Q4_K", "Q4_K", "Q6_K"], sizes=BLOCK_SIZES)
    growth = "16 expert matrices in Q6_K .* int8, growing from 0.9 MB to 1.1 MB"
    with pytest.warns(UserWarning, match=growth) as seen:
        model = load_model(path)
    assert len(seen) == 1
    tiny.assert_matches(model, reference, "int8")
    with pytest.warns(UserWarning, match=growth):
        assert pack_model(path, packed) == ["group4_k+int8"] * 2
    assert torch.equal(
        load_model(packed, "int8")(tiny.tokens()).logits, model(tiny.tokens()).logits
    )
    with pytest.raises(ValueError, match=r"packed as group4_k\+int8"):
        load_model(packed, "int4")


def test_nvfp4_from_gguf_takes_its_second_scale(tmp_path):
    reference = formats.gguf_file("qwen3_moe", tmp_path / "model.gguf", ["NVFP4"] * 3)
    tiny.copy("qwen3_moe", tmp_path)
    with pytest.warns(UserWarning, match="NVFP4 with a second scale") as seen:
        assert_converted(reference, tmp_path / "model.gguf")
    assert len(seen) == 1


def load_edited(edit, folder, **options):
    path = folder / "model.gguf"
    reference = formats.gguf_file("mixtral", path, edit=edit, **options)
    return load_model(tiny.published("mixtral"), gguf_file=path), reference


@pytest.mark.filterwarnings("error::UserWarning")
def test_gguf_scales_old_layouts_and_harmless_tensors(tmp_path):
    def edit(tensors):
        for name in [name for name in tensors if name.endswith("_exps.weight")]:
            data, kind = tensors.pop(name)
            tensors |= {name.replace("_exps", f".{e}"): (data[e], kind) for e in range(len(data))}
        quarter = torch.tensor([0.25]).numpy(), None
        for stem in ("blk.1.attn_q", "output"):
            tensors[f"{stem}.weight"] = tensors[f"{stem}.weight"][0] * 4, None
            tensors[f"{stem}.scale"] = tensors[f"{stem}.input_scale"] = quarter
        tensors["blk.2.nextn.enorm.weight"] = tensors["blk.2.attn_norm.weight"] = quarter

    assert_runs_unchanged(*load_edited(edit, tmp_path))


@pytest.mark.parametrize("experts_only", [False, True])
@pytest.mark.parametrize("name", ["blk.0.ffn_up_exps.bias", "blk.2.attn_q.weight", "new.scale"])
def test_a_gguf_tensor_that_is_not_used_is_named(name, experts_only, tmp_path):
    extra = {name: (torch.ones(8, 96).numpy(), None)}
    with pytest.warns(UserWarning, match=f" 1 of .*{name}"):
        load_edited(lambda tensors: tensors.update(extra), tmp_path, experts_only=experts_only)


def test_a_gguf_scale_of_another_shape_is_refused(tmp_path):
    extra = {"blk.0.ffn_up_exps.scale": (torch.ones(96).numpy(), None)}
    with pytest.raises(ValueError, match=r"ffn_up_exps.scale has shape \[96\]"):
        load_edited(lambda tensors: tensors.update(extra), tmp_path)


def test_split_gguf(tmp_path):
    reference = formats.gguf_file("olmoe", tmp_path / "model.gguf", split_max_tensors=10)
    model = load_model(tiny.copy("olmoe", tmp_path), gguf_file="model-00001-of-00003.gguf")
    assert_runs_unchanged(model, reference)
