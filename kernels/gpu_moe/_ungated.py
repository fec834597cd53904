"""`Gemms.up` and `Gemms.activation_grad` for ReLU squared, from any back end's plain product."""

from torch import Tensor

from moekit.kernels.gpu_moe import _routing
from moekit.kernels.gpu_moe._backends import Gemms
from moekit.kernels.gpu_moe._routing import Routing


def up(
    gemms: Gemms, x: Tensor, weights: Tensor, bias: Tensor | None, routing: Routing, keep: bool
) -> tuple[Tensor, Tensor]:
    """What is kept is already rectified, since the gradient needs no more."""
    rectified = gemms.project(_routing.gather(x, None, routing), weights, bias, routing, True)
    rectified.relu_()
    if not keep:
        return rectified.square_(), rectified.new_empty(0, rectified.shape[1])
    # Rows of no expert are undefined, and a registered op's results must not be.
    rectified.masked_fill_(~routing.is_routed().flatten()[routing.order, None], 0)
    return rectified.square(), rectified


def activation_grad(
    gemms: Gemms, dy: Tensor, down: Tensor, rectified: Tensor, weights: Tensor, routing: Routing
) -> tuple[Tensor, Tensor, Tensor]:
    d_hidden = gemms.project(_routing.gather(dy, None, routing), down, None, routing, False)
    scales = weights.flatten()[routing.order, None].float()
    positive = rectified.float()
    half_slope = positive * d_hidden
    dots = (half_slope * positive).sum(-1)[routing.inverse].view(weights.shape)
    d_weights = dots.masked_fill_(~routing.is_routed(), 0).to(weights.dtype)
    d_pre = half_slope.mul_(2 * scales).to(dy.dtype)
    return d_pre, (positive.square() * scales).to(dy.dtype), d_weights
