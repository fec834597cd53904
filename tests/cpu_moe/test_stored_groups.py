"""A saved layer of each group scheme, which every release must open. They are never made again.

expected.safetensors has every 13th of each one's weights, worked out from the matrices that it was
packed from.
"""

import pytest
import safetensors.torch
import torch

from moekit.kernels import CpuExperts
from tests import support
from tests.cpu_moe.layers import assert_right, random_inputs

FOLDER = support.ROOT / "tests/cpu_moe/stored_groups"


@pytest.mark.parametrize("name", ["group4_k-group4_zero", "group4_offset-group4_wide"])
def test_the_layer_opens(name, isa):
    layer = CpuExperts.load(FOLDER / f"{name}.safetensors", isa=isa)
    assert layer.format == name.replace("-", "+")
    weights = torch.cat([matrix.flatten() for matrix in layer.dequantize(0)])
    expected = safetensors.torch.load_file(FOLDER / "expected.safetensors")[name]
    assert torch.equal(weights[::13], expected)
    inputs = random_inputs(layer)
    assert_right(layer(*inputs), layer, *inputs)
