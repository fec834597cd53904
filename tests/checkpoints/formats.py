"""Quantised checkpoints, written and read back by each format's own library.

Each writer returns the model with the values that the library says the checkpoint holds.
"""

import itertools
import re
import types

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from moekit.kernels.checkpoints import _encodings, _stored
from tests import support
from tests.checkpoints.write_samples import digest
from tests.models import tiny

SAMPLES = support.ROOT / "tests/checkpoints/samples"


def _rewrite(family, folder, encode, settings, pattern):
    """`encode(name, weight)` gives the stored tensors and their decoded value."""
    decoded = tiny.read_tensors(tiny.copy(family, folder))
    stored = dict(decoded)
    for name in filter(re.compile(pattern).search, list(decoded)):
        tensors, values = encode(name, stored.pop(name))
        stored.update(tensors)
        # Other weights take the checkpoint's type, as when transformers dequantises them.
        decoded[name] = values.float() if ".experts." in name else values.bfloat16()
    tiny.write_tensors(tiny.copy(family, folder / "decoded"), decoded)
    tiny.write_tensors(folder, stored)
    tiny.edit_config(folder, quantization_config=settings)
    return tiny.eager(folder / "decoded")


def fp8(family, folder, block=128):
    """As DeepSeek and Qwen publish it: attention too, and short blocks at the edges."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(block, block))
    quantizer = types.SimpleNamespace(quantization_config=config)

    def encode(name, weight):
        rows, columns = weight.shape
        padded = F.pad(weight, (0, -columns % block, 0, -rows % block))
        values, scales = Fp8Quantize(quantizer).convert({name: padded}).values()
        decoded = Fp8Dequantize(quantizer)._dequantize_one(values, scales, torch.float32)
        tensors = {name: values[:rows, :columns], f"{name}_scale_inv": scales}
        return tensors, decoded[:rows, :columns]

    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [block, block]}
    return _rewrite(family, folder, encode, settings, r"(_proj\w*|\.w[123])\.weight$")


def _compress(weight, format, arguments):
    """A matrix's stored tensors and their decoded value, from compressed-tensors."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    groups = weight.unflatten(-1, (-1, arguments.group_size or weight.shape[-1]))
    whole = generate_gparam(weight.min(), weight.max()) if format.startswith("nvfp4") else None
    scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, whole)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = BaseCompressor.get_value_from_registry(format)
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
    stored = compressor.compress(state | ({"weight_global_scale": whole} if whole else {}), scheme)
    wide = dict(stored)
    if wide["weight_scale"].is_floating_point():  # Or it would round the products to 16 bits.
        wide["weight_scale"] = wide["weight_scale"].float()
    return stored, compressor.decompress(wide, scheme)["weight"]


def _arguments(**settings):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationArgs

    return QuantizationArgs(**settings)


MXFP4 = {"num_bits": 4, "type": "float", "group_size": 32, "scale_dtype": torch.uint8}
NVFP4 = {"num_bits": 4, "type": "float", "group_size": 16, "strategy": "tensor_group"}


def compressed_tensors(family, folder, format="pack-quantized", scales=torch.bfloat16, **weights):
    arguments = _arguments(**(weights or {"num_bits": 4, "group_size": 32}))

    def encode(name, weight):
        stored, decoded = _compress(weight.to(scales), format, arguments)
        return {name.removesuffix("weight") + key: value for key, value in stored.items()}, decoded

    settings = {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": {"weights": arguments.model_dump(mode="json")}},
    }
    return _rewrite(family, folder, encode, settings, r"experts\.\d+\..*weight$")


def from_sample(name, folder, settings):
    """A qwen3_moe whose experts are the matrices of a sample, each scaled by a power of two."""
    path = SAMPLES / f"{name}.safetensors"
    weights = _encodings.decode(_stored.read_header(path), settings, folder)
    with safetensors.safe_open(path, "pt") as file:
        assert {name: digest(weight.read()) for name, weight in weights.items()} == file.metadata()
    sample, factors = safetensors.torch.load_file(path), itertools.cycle([1, 0.5, 2, 1, 2])

    def encode(name, weight):
        factor, prefix = next(factors), f"{len(weight)}."
        tensors = {
            name.removesuffix("weight") + key.removeprefix(prefix): (
                value * factor if key.endswith(("scales", "scale_2")) else value
            )
            for key, value in sample.items()
            if key.startswith(prefix)
        }
        return tensors, weights[f"{prefix}weight"].read() * factor

    return _rewrite("qwen3_moe", folder, encode, settings, r"experts\.\d+\..*weight$")


def gpt_oss_mxfp4(folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    arguments = _arguments(**MXFP4)

    def encode(name, weight):
        stored, _ = _compress(weight.mT.flatten(0, 1), "mxfp4-pack-quantized", arguments)
        scales = stored["weight_scale"].unflatten(0, (len(weight), -1))
        blocks = stored["weight_packed"].reshape(*scales.shape, 16)
        decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, decoded

    return _rewrite("gpt_oss", folder, encode, {"quant_method": "mxfp4"}, r"experts\.\w+_proj$")


GGUF_ARCHITECTURES = {
    "granitemoe": "granitemoe",
    "qwen3_moe": "qwen3moe",
    "mixtral": "llama",
    "olmoe": "olmoe",
    "deepseek_v3": "deepseek2",
    "glm4_moe": "glm4moe",
    "gpt_oss": "gpt-oss",
}


def _ggml_blocks(gguf, matrix, kind):
    """For a type that the gguf package cannot make, blocks that ggml made, in a random order."""
    samples = safetensors.torch.load_file(SAMPLES / "ggml.safetensors")
    if kind.name not in samples:
        return gguf.quantize(matrix.contiguous().numpy().copy(), kind)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = samples[kind.name].view(-1, size)
    generator = torch.Generator().manual_seed(int(matrix.abs().sum() * 1000))
    shape = (*matrix.shape[:-1], matrix.shape[-1] // values)
    return blocks[torch.randint(len(blocks), shape, generator=generator)].flatten(-2).numpy()


def gguf_file(
    family, path, kinds=("Q4_0",) * 3, *, experts_only=False, sizes=None, edit=None, **options
):
    """`kinds` are the types of gate, up and down. The other weights are written in float32.

    `sizes` changes the configuration, which is then saved beside the file. `edit` may change the
    file's tensors, which it gets as {name: (array, type)}.
    """
    gguf = pytest.importorskip("gguf")
    model, tensors = tiny.build(family, **(sizes or {})), {}
    source = tiny.save(model, path.parent) if sizes else tiny.published(family)
    for name, module in model.named_modules():
        if not name.endswith(".experts"):
            continue
        block = "blk." + name.split(".")[2]
        if module.is_transposed:
            gate_up, bias = module.gate_up_proj.mT, module.gate_up_proj_bias
            matrices = gate_up[:, 0::2], gate_up[:, 1::2], module.down_proj.mT
            biases = bias[:, 0::2], bias[:, 1::2], module.down_proj_bias
        else:
            matrices, biases = (*module.gate_up_proj.chunk(2, 1), module.down_proj), ()
        for role, matrix, kind in zip(("gate", "up", "down"), matrices, kinds, strict=True):
            kind = gguf.GGMLQuantizationType[kind]
            data = _ggml_blocks(gguf, matrix, kind)
            tensors[f"{block}.ffn_{role}_exps.weight"] = data, kind
            matrix.copy_(torch.from_numpy(gguf.dequantize(data, kind)))
            if kind.name == "NVFP4":
                scale = torch.linspace(1e-3, 2e-3, len(matrix)).roll(len(tensors))
                tensors[f"{block}.ffn_{role}_exps.scale"] = scale.numpy(), None
                tensors[f"{block}.ffn_{role}_exps.input_scale"] = scale.numpy(), None
                matrix *= scale[:, None, None]
        for role, bias in zip(("gate", "up", "down"), biases, strict=False):
            tensors[f"{block}.ffn_{role}_exps.bias"] = bias.contiguous().numpy(), None
    if not experts_only:
        for name, tensor in _gguf_dense(gguf, family, model.config, source):
            tensors[name] = tensor.float().contiguous().numpy(), None
    if edit:
        edit(tensors)
    writer = gguf.GGUFWriter(path, GGUF_ARCHITECTURES[family], **options)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


def _gguf_dense(gguf, family, config, source):
    """Follows llama.cpp's converter; test_real_files.py runs the converter itself."""
    codes = {name: code for code, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(codes[GGUF_ARCHITECTURES[family]], config.num_hidden_layers)
    for name, tensor in tiny.read_tensors(source).items():
        if re.search(r"\.experts\.|put_linear", name):
            continue
        name = name.replace("correction_bias", "correction.bias").replace("sinks", "sinks.weight")
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if family in ("granitemoe", "mixtral") and re.search(r"attn_[qk]\.", name):
            heads = config.num_attention_heads if "_q" in name else config.num_key_value_heads
            tensor = tensor.reshape(heads, 2, -1, tensor.shape[1]).swapaxes(1, 2).flatten(0, 2)
        if "attn_kv_b" in name:
            by_head = tensor.view(config.num_attention_heads, -1, tensor.shape[1])
            yield name.replace("kv_b", "k_b"), by_head[:, : config.qk_nope_head_dim].mT
            yield name.replace("kv_b", "v_b"), by_head[:, config.qk_nope_head_dim :]
        else:
            yield name, tensor
