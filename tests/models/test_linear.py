"""The dense layers that keep their weights in bf16."""

import pytest
import torch

from moekit.golden.compare import Tolerance, assert_close
from moekit.kernels import CpuPool, load_model
from moekit.kernels.models import _linear
from tests.models import tiny

SUMS_IN_FLOAT32 = Tolerance(row=1e-5, element=4e-5, floor=1)


def make(rows, columns, threads=2):
    generator = torch.Generator().manual_seed(rows)
    weight = torch.randn(rows, columns, generator=generator).bfloat16()
    bias = torch.nn.Parameter(torch.randn(rows, generator=generator), requires_grad=False)
    return _linear.WideningLinear(weight, bias, CpuPool(threads))


def inputs(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("tokens", [0, 1, 2, 3, 24, 25])
@pytest.mark.parametrize(
    ("rows", "columns"), [(1, 16), (4, 48), (7, 32), (131, 1024), (4099, 1040)]
)
def test_matches_float64(rows, columns, tokens):
    layer, x = make(rows, columns), inputs(1, tokens, 2 * columns)[..., ::2]
    wanted = x.double() @ layer.weight.double().T + layer.bias
    assert_close(layer(x), wanted, SUMS_IN_FLOAT32, dtype=torch.float32)


def test_many_tokens_without_onednn(monkeypatch):
    layer, x = make(131, 1024), inputs(40, 1024)
    wanted = layer(x)
    monkeypatch.setattr(_linear, "_HAS_ONEDNN", False)
    assert_close(layer(x), wanted, SUMS_IN_FLOAT32)


def test_bits_depend_on_neither_threads_nor_batch():
    x = inputs(5, 1024)
    assert torch.equal(make(131, 1024, 3)(x), torch.stack([make(131, 1024, 1)(row) for row in x]))


def test_a_wrong_width_is_an_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        make(8, 32)(inputs(2, 16))


def test_still_works_after_a_cast():
    layer, x = make(8, 32), inputs(2, 32)
    wanted = layer(x)
    assert_close(layer.float()(x), wanted, SUMS_IN_FLOAT32)
    assert layer.bfloat16()(x.bfloat16()).dtype == torch.bfloat16


def test_only_weights_that_lose_nothing_are_narrowed(tmp_path):
    tensors = tiny.read_tensors(tiny.copy("mixtral", tmp_path))
    name = "model.layers.0.self_attn.k_proj.weight"
    tensors[name] = tensors[name].float()
    tensors[name][-1, -1] = 1 + 2**-12
    tiny.write_tensors(tmp_path, tensors)
    attention = load_model(tmp_path).model.layers[0].self_attn
    assert attention.q_proj.weight.dtype == torch.bfloat16
    assert torch.equal(attention.k_proj.weight, tensors[name])
