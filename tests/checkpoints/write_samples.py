"""Writes samples/, with the quantisers that are too large to be a dependency of the tests.

    pip install auto-round==0.16.1 nvidia-modelopt==0.49.0
    moekit bench build_ggml
    python tests/checkpoints/write_samples.py

ggml.safetensors has rows of blocks by type. Each other file has the tensors of a [64, 128] and a
[128, 64] matrix, and in its metadata a digest of the values that the library decodes from them.
"""

import functools
import hashlib
from pathlib import Path

import safetensors.torch
import torch

SAMPLES = Path(__file__).with_name("samples")
SHAPES = (64, 128), (128, 64)


def digest(values):
    # Adding zero turns -0 into 0.
    return hashlib.sha256((values.float() + 0).contiguous().numpy().tobytes()).hexdigest()


def ggml_blocks():
    import gguf

    from moekit.bench.peers import ggml

    rows, blocks = torch.randn(16, 256) / 16, {}
    for name in ("Q4_K", "Q6_K", "IQ4_NL", "NVFP4"):
        kind = gguf.GGMLQuantizationType[name]
        type = ggml.Type(int(kind), *gguf.GGML_QUANT_SIZES[kind], repack=False)
        # NVFP4's own scales are too coarse for small weights, so it always has a second one.
        blocks[name] = ggml._quantize(ggml.library(), type, rows * (1000 if name == "NVFP4" else 1))
    return blocks


def linear_and_grid(weight, group, symmetric):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    groups = weight.unflatten(1, (-1, group))
    low, high = groups.amin(-1), groups.amax(-1)
    if symmetric:
        return linear, (groups.abs().amax(-1) / 7.5).half(), torch.full_like(low, 8)
    return linear, ((high - low) / 15).half(), (-15 * low / (high - low)).round()


def gptq(weight, symmetric=False, version=1):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    rows, columns = weight.shape
    kind = (qlinear_torch_zp if version == 1 else qlinear_torch).QuantLinear
    layer = kind(4, 64, columns, rows, bias=False)
    layer.device = "cpu"
    layer.pack(*linear_and_grid(weight, 64, symmetric), device="cpu")
    stored = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}
    layer.scales = layer.scales.float()  # Or it would round the products to 16 bits.
    return stored, layer(torch.eye(columns)).T


def awq(weight):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    linear, scales, zeros = linear_and_grid(weight, 32, False)
    layer = WQLinear_GEMM.from_linear(linear, 4, 32, False, scales.T, zeros.T, "cpu")
    stored = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}
    return stored, dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).T


def modelopt(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scale, second = NVFP4QTensor.quantize(weight, 16)
    stored = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": second}
    return stored, packed.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})


def main():
    torch.manual_seed(0)
    safetensors.torch.save_file(ggml_blocks(), SAMPLES / "ggml.safetensors")
    writers = {
        "gptq": gptq,
        "gptq_symmetric": functools.partial(gptq, symmetric=True),
        "gptq_v2": functools.partial(gptq, version=2),
        "awq": awq,
        "modelopt": modelopt,
    }
    for name, write in writers.items():
        tensors, digests = {}, {}
        for rows, columns in SHAPES:
            weight = torch.randn(rows, columns) / columns**0.5
            stored, decoded = write(weight.clone())
            assert (decoded - weight).norm() < 0.13 * weight.norm()
            tensors |= {f"{rows}.{key}": value.contiguous() for key, value in stored.items()}
            digests[f"{rows}.weight"] = digest(decoded.detach())
        safetensors.torch.save_file(tensors, SAMPLES / f"{name}.safetensors", digests)


if __name__ == "__main__":
    main()
