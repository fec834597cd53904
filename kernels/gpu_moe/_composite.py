"""The expert layer in plain torch ops, for the derivatives that the kernels do not compute."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels.formats.gating import activate_fused
from moekit.kernels.gpu_moe._routing import Routing


def forward(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    routing: Routing,
    activation: str,
) -> Tensor:
    """Has derivatives of every order, in both modes. On a GPU it makes the host wait."""
    counts = [int(count) for count in routing.counts.cpu()]
    tokens, slots = routing.tokens[: sum(counts)], routing.order[: sum(counts)]
    outputs = []
    with torch.autocast(x.device.type, enabled=False):
        # Idle experts run too, so that their gradients are zero and not missing.
        for rows, first, second, first_bias, second_bias in zip(
            x[tokens].split(counts),
            gate_up.unbind(),
            down.unbind(),
            [None] * len(counts) if gate_up_bias is None else gate_up_bias.unbind(),
            [None] * len(counts) if down_bias is None else down_bias.unbind(),
            strict=True,
        ):
            pre = F.linear(rows, first, first_bias).float()
            hidden = activate_fused(pre, activation).to(x.dtype)
            outputs.append(F.linear(hidden, second, second_bias))
        weighted = torch.cat(outputs).float() * weights.flatten()[slots, None]
        by_slot = F.pad(weighted, (0, 0, 0, routing.slots - len(slots)))[routing.inverse]
        return by_slot.unflatten(0, weights.shape).sum(1).to(x.dtype)


def backward(
    dy: Tensor, inputs: list[Tensor | None], routing: Routing, activation: str, needs: list[bool]
) -> tuple[Tensor, ...]:
    """As `_passes.backward`, but the gradients can be differentiated in their turn."""
    with torch.enable_grad():
        # The routing weights depend on x. Aliases keep that path out of the gradient of x.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        y = forward(*aliases, routing, activation)  # type: ignore[arg-type, call-arg]
    wanted = [alias for alias, need in zip(aliases, needs, strict=True) if need]
    return torch.autograd.grad(y, wanted, dy, create_graph=torch.is_grad_enabled())  # type: ignore[arg-type]
