"""How the plug-in reads vLLM's layers, on stand-ins with the attributes that it uses."""

import tomllib
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from moekit.golden.compare import assert_close
from moekit.golden.cpu_moe import layer_tolerance
from moekit.kernels import CpuPool, vllm
from moekit.kernels.vllm import _layer
from tests import support

E, H, WIDTH = 4, 128, 192


def stand_in(activation="silu", use_ep=False, tp_size=1, is_lora_enabled=False, **changes):
    generator = torch.Generator().manual_seed(0)
    rows = WIDTH if activation.endswith("no_mul") else 2 * WIDTH
    parallel = SimpleNamespace(use_ep=use_ep, tp_size=tp_size)
    attributes = {
        "moe_config": SimpleNamespace(
            moe_parallel_config=parallel, is_lora_enabled=is_lora_enabled, has_bias=True
        ),
        "activation": SimpleNamespace(value=activation),
        "apply_router_weight_on_input": False,
        "w13_weight": torch.randn(E, rows, H, generator=generator) / H**0.5,
        "w13_bias": torch.randn(E, rows, generator=generator),
        "w2_weight": torch.randn(E, H, WIDTH, generator=generator) / WIDTH**0.5,
        "w2_bias": torch.randn(E, H, generator=generator) / 4,
    }
    unset = dict.fromkeys(["swiglu_limit", "swiglu_alpha", "swiglu_beta"])
    return SimpleNamespace(**attributes | unset | changes)


def halves(function):
    return lambda h: function(*h.chunk(2, -1))


def gpt_oss(h):
    gate, up = h[:, ::2].clamp(max=7), h[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


@pytest.mark.parametrize(
    ("options", "function"),
    [
        ({}, halves(lambda g, u: functional.silu(g) * u)),
        (
            {"swiglu_limit": 1.0},
            halves(lambda g, u: functional.silu(g.clamp(max=1)) * u.clamp(-1, 1)),
        ),
        ({"activation": "gelu"}, halves(lambda g, u: functional.gelu(g) * u)),
        ({"activation": "relu2_no_mul"}, lambda h: h.relu().square()),
        ({"activation": "swigluoai"}, gpt_oss),
    ],
    ids=["silu", "limit", "gelu", "relu2", "interleaved"],
)
def test_a_packed_layer_computes_what_vllms_would(options, function):
    layer, x = stand_in(**options), torch.randn(5, H, generator=torch.Generator().manual_seed(1))
    _layer.check_layer(layer)
    experts = _layer.pack(layer, "int8", CpuPool(1))
    y = experts(x, torch.full((5, 1), 2, dtype=torch.int32), torch.ones(5, 1))
    hidden = function(x @ layer.w13_weight[2].T + layer.w13_bias[2])
    wanted = hidden @ layer.w2_weight[2].T + layer.w2_bias[2]
    assert_close(y, wanted, layer_tolerance("int8", torch.float32, against="original"))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_ep": True}, "expert parallelism"),
        ({"tp_size": 2}, "tensor parallelism"),
        ({"is_lora_enabled": True}, "LoRA"),
        ({"apply_router_weight_on_input": True}, "weight an expert's input"),
        ({"activation": "situ"}, "the activation situ"),
        ({"swiglu_alpha": 1.5}, "swiglu_alpha"),
        ({"activation": "gelu", "swiglu_limit": 7.0}, "swiglu_limit with the activation gelu"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(options, named):
    with pytest.raises(ValueError, match=f"--quantization moekit does not support .*{named}"):
        _layer.check_layer(stand_in(**options))


def test_the_formats_come_from_the_additional_config():
    assert _layer.read_options({"other": 1}) == {"format": "int8", "dense_format": "int8"}
    assert _layer.read_options({"moekit": {"format": "int4"}})["format"] == "int4"
    with pytest.raises(ValueError, match="'fp8': choose int8 or int4"):
        _layer.read_options({"moekit": {"format": "fp8"}})
    with pytest.raises(ValueError, match="takes only format and dense_format"):
        _layer.read_options({"moekit": {"fromat": "int4"}})


def test_exact_dense_layers_are_packed_only_if_that_loses_nothing():
    assert _layer.dense_format("model.layers.0.o_proj", torch.bfloat16, "exact") == "bf16"
    assert _layer.dense_format("model.layers.0.o_proj", torch.float16, "exact") is None
    assert _layer.dense_format("lm_head", torch.float16, "int8") == "int8"
    assert _layer.dense_format("model.layers.0.mlp.gate", torch.bfloat16, "int8") is None


def test_the_entry_point_names_the_function():
    project = tomllib.loads((support.ROOT / "pyproject.toml").read_text())["project"]
    named = project["entry-points"]["vllm.general_plugins"]["moekit"]
    assert named == f"{vllm.register.__module__}:{vllm.register.__name__}"
