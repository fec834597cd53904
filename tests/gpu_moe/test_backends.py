"""The choice of a back end, on fake CUDA tensors, and the activations' table."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from moekit.kernels.formats import ACTIVATIONS, gating
from moekit.kernels.gpu_moe import _backends
from moekit.kernels.gpu_moe.cuda import _library


@pytest.fixture
def choose(monkeypatch):
    def run(name=None, *, gpu=90, tokens=64, hidden=64, keep=False, strided=False, **options):
        monkeypatch.setattr(_library, "_capability", lambda device: gpu)
        options = {"device": "cuda:0", "dtype": torch.bfloat16} | options
        with FakeTensorMode():
            gate_up = torch.empty(16, 64, hidden, **options)
            strides = (32 * hidden, 1, hidden) if strided else (32 * hidden, 32, 1)
            down = torch.empty_strided((16, hidden, 32), strides, **options)
            return _backends.choose(name, gate_up, down, torch.empty(tokens, 2), keep)

    return run


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ({}, "hopper"),
        ({"tokens": 4}, "decode"),
        ({"tokens": 5}, "hopper"),
        ({"tokens": 1, "keep": True}, "hopper"),
        ({"tokens": 1, "gpu": 80}, "decode"),
        ({"tokens": 1, "gpu": 0}, "triton"),
        ({"tokens": 1, "strided": True}, "triton"),
        ({"gpu": 100}, "triton"),
        ({"hidden": 60}, "triton"),
        ({"dtype": torch.float32}, "triton"),
        ({"device": "cpu"}, "torch"),
        ({"name": "decode", "strided": True}, "decode"),
        ({"name": "hopper", "strided": True, "tokens": 1}, "hopper"),
    ],
    ids=str,
)
def test_the_first_back_end_that_takes_the_call_is_chosen(choose, call, expected):
    assert choose(**call) == expected


@pytest.mark.parametrize(
    ("name", "call", "reason"),
    [
        ("hopper", {"gpu": 80}, "needs a GPU of compute capability 9.0"),
        ("hopper", {"gpu": 0}, "needs moekit built with nvcc"),
        ("hopper", {"hidden": 60}, "needs H a multiple of 8"),
        ("decode", {"dtype": torch.float32}, "needs bf16 or fp16"),
        ("decode", {"keep": True}, "gives no gradients"),
    ],
)
def test_a_named_back_end_says_why_it_declines(choose, name, call, reason):
    with pytest.raises(ValueError, match=f"the {name} back end {reason}"):
        choose(name, **call)


def _gate_and_up(dtype):
    generator = torch.Generator().manual_seed(0)
    return 5 * torch.randn(2, 4096, generator=generator).to(dtype)


@pytest.mark.parametrize(
    ("name", "function"),
    [("silu", F.silu), ("gelu", F.gelu), ("gelu_tanh", torch.nn.GELU("tanh"))],
)
def test_an_activation_that_torch_has_gives_its_bits(name, function):
    gate, up = _gate_and_up(torch.bfloat16)
    assert torch.equal(gating.activate(gate, up, name), function(gate) * up)


@pytest.mark.parametrize("curve", ["kSigmoid", "kNormalCdf"])
@pytest.mark.parametrize("cubic", [0.0, 0.03])
def test_a_new_row_gets_its_formula_and_derivatives(monkeypatch, curve, cubic):
    row = ACTIVATIONS["silu"]._replace(curve=curve, scale=0.8, cubic=cubic, limit=4, up_offset=0.5)
    monkeypatch.setitem(ACTIVATIONS, "new", row._replace(gate_limit=4))
    gate, up = inputs = _gate_and_up(torch.float64).requires_grad_()
    g = gate.clamp(max=4)
    z = 0.8 * (g + cubic * g**3)
    share = 1 / (1 + (-z).exp()) if curve == "kSigmoid" else (1 + (z / 2**0.5).erf()) / 2
    expected = g * share * (up.clamp(-4, 4) + 0.5)
    torch.testing.assert_close(gating.activate(gate, up, "new"), expected)
    (slopes,) = torch.autograd.grad(expected.sum(), inputs)
    torch.testing.assert_close(torch.stack(gating.derivatives(gate, up, "new")), slopes)
