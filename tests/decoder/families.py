"""Tiny models that between them use every field of a description."""

import functools
import tempfile
from pathlib import Path

import pytest
import torch

from moekit.golden.compare import assert_close
from moekit.kernels import CpuPool, load_model
from moekit.kernels.base.cpu import available_isas
from moekit.kernels.decoder import Decoder
from tests.models import tiny

WINDOW = 6
_QWEN = {"num_experts": tiny.EXPERTS, "moe_intermediate_size": 64}
_SHARED = {**_QWEN, "shared_expert_intermediate_size": 80}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
VARIANTS = {
    "granitemoe": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.1,
        "logits_scaling": 6.0,
    },
    "qwen2_moe": {
        **_SHARED,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": [0], "head_dim": 40},
    "mixtral": {"sliding_window": WINDOW},
    "olmoe": {"clip_qkv": 1.5, "num_key_value_heads": 2},
    "glm4_moe": {"routed_scaling_factor": 2.5},
    "gpt_oss": {"sliding_window": WINDOW},
    "deepseek_v3": {"rope_parameters": {**_YARN, "rope_theta": 1e4, "mscale_all_dim": 1.0}},
    "deepseek_v3/no_q_rank": {"q_lora_rank": None, "rope_interleave": False},
}
_OTHERS = {
    "olmoe/dynamic": {
        "max_position_embeddings": 16,
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
    },
    "qwen3_next": {
        **_SHARED,
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
}
_SCRATCH = tempfile.TemporaryDirectory(prefix="moekit-families-")


@functools.cache
def eager(name):
    settings = (VARIANTS | _OTHERS)[name]
    return tiny.build(name.partition("/")[0], attn_implementation="eager", **settings)


@functools.cache
def folder(name):
    return tiny.save(eager(name), Path(_SCRATCH.name, name))


def load(name, threads=3, **options):
    return load_exact(folder(name), threads, **options)


def load_exact(path, threads=3, **options):
    """With bf16 experts, on an ISA that does not round their tokens, the model is exact."""
    exact_isas = [isa for isa in available_isas() if isa not in ("amx", "avx512_bf16")]
    with pytest.MonkeyPatch.context() as patch:
        if "format" not in options:
            patch.setenv("MOEKIT_ISA", exact_isas[0])
        return load_model(path, **{"format": "bf16", **options}, pool=CpuPool(threads))


shared = functools.cache(load)


def cache_of(output):
    return output["cache"] if "cache" in output else output["past_key_values"]


def step(model, ids, previous=None, **options):
    """A call that continues `previous`, under either of transformers' names for the cache."""
    if previous is not None:
        options["cache" if "cache" in previous else "past_key_values"] = cache_of(previous)
    return model(ids, use_cache=True, **options)


def assert_same(ours, theirs):
    assert_close(ours, theirs, tiny.FLOAT32, name="logits")


def count_blocks(monkeypatch):
    """Returns a list that gets the blocks and the tokens of each native run."""
    runs, run = [], Decoder.run

    def counting(decoder, x, *arguments):
        runs.append((len(decoder.blocks), len(x)))
        return run(decoder, x, *arguments)

    monkeypatch.setattr(Decoder, "run", counting)
    return runs


def padded(length=14):
    """Three sequences: whole, padded on the left, and with a hole."""
    mask = torch.ones(3, length, dtype=torch.int64)
    mask[1, :5] = mask[2, 3:5] = 0
    return tiny.tokens(length, 3), mask
