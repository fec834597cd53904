"""`MoE`: a router, its experts and optional shared experts, as one module."""

from typing import Any

import torch
from torch import Tensor, nn

from moekit.kernels.base.torch import ops
from moekit.kernels.formats import UNGATED, find_activation
from moekit.kernels.formats.gating import activate
from moekit.kernels.gpu_moe._checks import check_positive
from moekit.kernels.gpu_moe._experts import moe_experts
from moekit.kernels.gpu_moe._router import Router

_LOST_LOSS = (
    "MoE.aux_loss has no gradient under reentrant checkpointing: pass return_aux_loss=True and"
    " return the loss from the checkpointed function, or use use_reentrant=False"
)


class MoE(nn.Module):
    """Maps tokens [...,H] to the weighted sum of their experts, plus the shared experts.

    After each call, `aux_loss` holds the router's balancing loss, to be added to the training loss.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        router: Router | None = None,
        activation: str = "silu",
        bias: bool = False,
        num_shared_experts: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(intermediate_size=intermediate_size)
        find_activation(activation)
        if num_shared_experts != 0:
            check_positive(num_shared_experts=num_shared_experts)
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        wanted = hidden_size, num_experts, top_k
        if router is None:
            router = Router(*wanted, **place)
        elif (sizes := (router.hidden_size, router.num_experts, router.top_k)) != wanted:
            raise ValueError(
                f"the router's hidden_size, num_experts and top_k are {sizes}, not {wanted}"
            )
        self.gate = router.to(**place)
        self.experts = _Experts(
            num_experts, hidden_size, intermediate_size, activation, bias, **place
        )
        shared_size = num_shared_experts * intermediate_size
        self.shared_experts = (
            _SharedExperts(hidden_size, shared_size, activation, bias, **place)
            if shared_size
            else None
        )
        self.aux_loss: Tensor | None = None

    def forward(
        self, x: Tensor, *, mask: Tensor | None = None, return_aux_loss: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With `return_aux_loss`, returns the loss too and leaves the attribute alone.

        Use that where a side effect would be lost: under reentrant or compiled checkpointing.
        `mask` [...] is false or 0 for padding, which then stays out of the loss.
        """
        # A subclass of Router need not take a mask.
        routes = self.gate(x) if mask is None else self.gate(x, mask=mask)
        expert_ids, routing_weights, aux_loss = routes
        y: Tensor = self.experts(x, expert_ids, routing_weights)
        if self.shared_experts is not None:
            y = y + self.shared_experts(x).to(y.dtype)
        if return_aux_loss:
            return y, aux_loss
        if self.gate.training and self.gate.aux_loss_coef and _is_in_autograd_function():
            with torch.enable_grad():
                aux_loss = ops.forbid_gradient(
                    _LOST_LOSS, aux_loss, torch.empty(0, requires_grad=True)
                )
        self.aux_loss = aux_loss
        return y

    def __getstate__(self) -> dict[str, Any]:
        # A tensor inside an autograd graph cannot be copied.
        return {**super().__getstate__(), "aux_loss": None}


def _is_in_autograd_function() -> bool:
    """Its forward pass, unlike `torch.no_grad`, turns off forward mode as well."""
    return not (
        torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or torch._C._is_fwd_grad_enabled()
        or torch.is_inference_mode_enabled()
    )


class _Experts(nn.Module):
    """The stacked weights, under the names that transformers gives them."""

    def __init__(
        self, experts: int, hidden: int, width: int, activation: str, bias: bool, **place: Any
    ) -> None:
        super().__init__()

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(experts, *shape, **place))

        self.activation = activation
        rows = width if activation == UNGATED else 2 * width
        self.gate_up_proj, self.down_proj = parameter(rows, hidden), parameter(hidden, width)
        self.gate_up_proj_bias = parameter(rows) if bias else None
        self.down_proj_bias = parameter(hidden) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each expert's matrices start as those of an `nn.Linear` do."""
        for weight in (self.gate_up_proj, self.down_proj):
            nn.init.uniform_(weight, -(weight.shape[2] ** -0.5), weight.shape[2] ** -0.5)
        for bias in (self.gate_up_proj_bias, self.down_proj_bias):
            if bias is not None:
                nn.init.zeros_(bias)

    def forward(self, x: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
        return moe_experts(
            *(x, self.gate_up_proj, self.down_proj, expert_ids, routing_weights),
            activation=self.activation,
            gate_up_bias=self.gate_up_proj_bias,
            down_bias=self.down_proj_bias,
        )

    def extra_repr(self) -> str:
        experts, hidden, width = self.down_proj.shape
        return f"{experts} x ({hidden} -> {width} -> {hidden}), {self.activation}"

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Also takes `N.{gate,up,down}_proj.{weight,bias}`. `state_dict` is torch's own copy."""
        errors: list[str] = args[-1]
        for name, parameter in self.named_parameters():
            if prefix + name in state_dict:
                continue
            inward = ("up",) if self.activation == UNGATED else ("gate", "up")
            parts = inward if name.startswith("gate_up") else ("down",)
            kind = "bias" if name.endswith("bias") else "weight"
            keys = [f"{prefix}{e}.{p}_proj.{kind}" for e in range(len(parameter)) for p in parts]
            if not any(key in state_dict for key in keys):
                continue
            shape = (parameter.shape[1] // len(parts), *parameter.shape[2:])
            wrong = [key for key in keys if key not in state_dict or state_dict[key].shape != shape]
            if wrong:
                errors.append(f"{wrong[0]} must be present, with shape {list(shape)}")
                continue
            stacked = torch.stack([state_dict.pop(key) for key in keys])
            state_dict[prefix + name] = stacked.view(parameter.shape)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _SharedExperts(nn.Module):
    """Experts that every token visits, side by side as one wide feed-forward layer."""

    def __init__(self, hidden: int, width: int, activation: str, bias: bool, **place: Any) -> None:
        super().__init__()
        self.activation = activation
        gated = activation != UNGATED
        self.gate_proj = nn.Linear(hidden, width, bias, **place) if gated else None
        self.up_proj = nn.Linear(hidden, width, bias, **place)
        self.down_proj = nn.Linear(width, hidden, bias, **place)

    def forward(self, x: Tensor) -> Tensor:
        gate = x if self.gate_proj is None else self.gate_proj(x)
        y: Tensor = self.down_proj(activate(gate, self.up_proj(x), self.activation))
        return y
