"""Rounding to int4 with error feedback."""

import pytest
import torch

from moekit.kernels import CpuExperts, CpuPool
from moekit.kernels.cpu_matmul import PackedMatrix, error_shares, pack_with_feedback

POOL = CpuPool(2)


def gaussian(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def rounded(weight, hessian, pool=POOL):
    strips = pack_with_feedback([weight], error_shares(hessian), pool)
    return PackedMatrix.from_bytes(strips, "int4", weight.shape).dequantize()


def cost(error, hessian):
    return float(((error @ hessian) * error).sum())


# These have padded rows and columns, two windows of rotation, repeated signs, and two chunks.
@pytest.mark.parametrize(("rows", "columns"), [(200, 64), (133, 150), (64, 704), (4130, 64)])
def test_without_correlation_it_errs_as_the_plain_packer_does(rows, columns):
    weight, identity = gaussian(rows, columns), torch.eye(columns)
    plain = cost(PackedMatrix(weight, "int4").dequantize() - weight, identity)
    assert cost(rounded(weight, identity) - weight, identity) < 1.05 * plain


def test_the_error_falls_as_far_as_the_factorisation_predicts():
    weight, basis = gaussian(256, 192), torch.linalg.qr(gaussian(192, 192, seed=1))[0]
    hessian = (basis * torch.logspace(0, -2, 192)) @ basis.T
    # A random basis stays random when rotated, so D is that of the matrix as it is.
    predicted = float(torch.linalg.cholesky(hessian).diagonal().square().sum() / hessian.trace())
    plain = cost(PackedMatrix(weight, "int4").dequantize() - weight, hessian)
    assert predicted < 0.6
    assert cost(rounded(weight, hessian) - weight, hessian) / plain == pytest.approx(predicted, 0.1)


def test_rows_of_any_size_keep_their_own_accuracy():
    weight = gaussian(32, 128) * torch.tensor([0, 1e-30, 1, 1e30]).repeat(8)[:, None]
    found = rounded(weight, torch.eye(128)).double()
    assert ((found - weight).norm(dim=1) <= 0.15 * weight.double().norm(dim=1)).all()


def test_the_bytes_do_not_depend_on_the_pool():
    weight, inputs = gaussian(96, 128), gaussian(500, 128, seed=1)
    hessian = inputs.T @ inputs
    assert torch.equal(rounded(weight, hessian, CpuPool(1)), rounded(weight, hessian, CpuPool(3)))


def test_gate_and_up_share_strips_as_in_an_expert_layer():
    gate, up = gaussian(2, 40, 128)
    layer = CpuExperts.from_experts([(0 * gate, 0 * up, torch.zeros(128, 40))], 1, "int4")
    strips = pack_with_feedback([gate, up], error_shares(torch.eye(128)), POOL)
    layer.native.gate_up.import_expert(0, strips.data_ptr())
    for found, wanted in zip(layer.dequantize(0), (gate, up), strict=False):
        assert (found - wanted).norm() < 0.1 * wanted.norm()


def test_shared_tables_suit_the_sensitive_rows():
    gate, up = gaussian(2, 40, 512)
    factors = [torch.tensor(group).repeat(10) for group in ([9.0, 1, 1, 1], [1.0, 1, 9, 1])]
    layer = CpuExperts.from_experts([(gate, up, torch.zeros(512, 40))], 1, "int4")

    def errors(*sensitivities):
        strips = pack_with_feedback([gate, up], error_shares(torch.eye(512)), POOL, sensitivities)
        layer.native.gate_up.import_expert(0, strips.data_ptr())
        difference = torch.stack(layer.dequantize(0)[:2]) - torch.stack([gate, up])
        return difference.view(2, 10, 4, 512).square().sum((1, 3))

    ratios = errors(*factors) / errors()
    assert torch.equal(ratios < 0.8, torch.stack(factors)[:, :4] > 1), ratios
    with pytest.raises(ValueError, match="one value for each row"):
        errors(factors[0])


def test_shares_of_another_width_are_refused():
    with pytest.raises(ValueError, match="do not fit 128 columns"):
        pack_with_feedback([gaussian(32, 128)], torch.eye(64), POOL)
