"""The routers: which experts each token goes to, and with what weights."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moekit.kernels.base.torch.checks import check_choice, check_tensor
from moekit.kernels.gpu_moe._checks import check_like, check_positive

_SCORINGS = ("softmax", "topk_softmax", "sigmoid")
# DeepSeek-V3 scores a group by its two best experts.
_GROUP_VOTES = 2


class Routes(NamedTuple):
    expert_ids: Tensor
    routing_weights: Tensor
    aux_loss: Tensor


class Router(nn.Module):
    """Maps tokens [...,H] to int64 ids [...,K], float32 weights [...,K] and the balancing loss.

    `scoring` is "softmax" (softmax, then top-k), "topk_softmax" (top-k, then softmax) or "sigmoid"
    (DeepSeek-V3: experts are chosen by score plus the buffer `e_score_correction_bias`, among the
    best `top_groups` of `num_groups`). The weights sum to `scale` if `renormalize` is set, and
    always with "topk_softmax". The loss is zero in eval mode.
    """

    e_score_correction_bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        scoring: str = "softmax",
        renormalize: bool = True,
        scale: float = 1.0,
        num_groups: int = 1,
        top_groups: int = 1,
        aux_loss_coef: float = 0.01,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(hidden_size=hidden_size, num_experts=num_experts, top_k=top_k)
        check_positive(num_groups=num_groups, top_groups=top_groups)
        check_choice("scoring", scoring, _SCORINGS)
        if num_groups > 1 and scoring != "sigmoid":
            raise ValueError('num_groups needs scoring="sigmoid"')
        if num_experts % num_groups or top_groups > num_groups:
            raise ValueError(
                f"num_groups ({num_groups}) must divide num_experts ({num_experts}) "
                f"and be at least top_groups ({top_groups})"
            )
        if top_k > (open_experts := num_experts // num_groups * top_groups):
            raise ValueError(f"top_k is {top_k}, but only {open_experts} experts can be chosen")
        self.hidden_size, self.num_experts, self.top_k = hidden_size, num_experts, top_k
        self.scoring, self.renormalize, self.scale = scoring, renormalize, scale
        self.num_groups, self.top_groups, self.aux_loss_coef = num_groups, top_groups, aux_loss_coef
        self.weight = nn.Parameter(
            torch.empty(num_experts, hidden_size, device=device, dtype=dtype)
        )
        self.bias = nn.Parameter(self.weight.new_empty(num_experts)) if bias else None
        selection_bias = self.weight.new_empty(num_experts, dtype=torch.float32)
        self.register_buffer(
            "e_score_correction_bias", selection_bias if scoring == "sigmoid" else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, -(self.hidden_size**-0.5), self.hidden_size**-0.5)
        for bias in (self.bias, self.e_score_correction_bias):
            if bias is not None:
                nn.init.zeros_(bias)

    def forward(self, x: Tensor, *, mask: Tensor | None = None) -> Routes:
        """`mask` [...] is false or 0 for padding, which is routed but left out of the loss."""
        check_tensor("x", x)
        if x.shape[-1:] != (self.hidden_size,):
            raise ValueError(f"x must be [...,{self.hidden_size}], got {list(x.shape)}")
        if mask is not None:
            _check_mask(mask, x)
        if self.scoring == "sigmoid":
            scores = self._float32_logits(x).sigmoid()
            ids = self._biased(scores.detach()).topk(self.top_k).indices
        else:
            logits = F.linear(x, self.weight, self.bias)
            scores = logits.softmax(-1, dtype=torch.float32)
            # By logit: far behind the best, probabilities underflow into ties.
            ids = logits.detach().topk(self.top_k).indices
        weights = scores.gather(-1, ids)
        if self.renormalize or self.scoring == "topk_softmax":
            # A lone weight is always 1, so it passes on its score's gradient instead of none.
            weights = weights - weights.detach() + 1 if self.top_k == 1 else _normalized(weights)
        if self.scale != 1:
            weights = weights * self.scale
        return Routes(ids, weights, self._balancing_loss(scores, ids, mask))

    def _float32_logits(self, x: Tensor) -> Tensor:
        """The selection bias moves in steps that a 16-bit logit would hide."""
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            bias = None if self.bias is None else self.bias.float()
            return F.linear(x.float(), self.weight.float(), bias)

    def _biased(self, scores: Tensor) -> Tensor:
        assert self.e_score_correction_bias is not None
        scores = scores + self.e_score_correction_bias
        if self.top_groups == self.num_groups:
            return scores
        groups = scores.view(
            *scores.shape[:-1], self.num_groups, self.num_experts // self.num_groups
        )
        votes = groups.topk(min(_GROUP_VOTES, groups.shape[-1])).values.sum(-1)
        closed = torch.ones_like(votes, dtype=torch.bool)
        closed = closed.scatter(-1, votes.topk(self.top_groups).indices, False)
        return groups.masked_fill(closed[..., None], -math.inf).flatten(-2)

    def _balancing_loss(self, scores: Tensor, ids: Tensor, mask: Tensor | None) -> Tensor:
        if not (self.training and self.aux_loss_coef):
            return scores.new_zeros(())
        shares = _normalized(scores) if self.scoring == "sigmoid" else scores
        tokens: Tensor | int
        if mask is None:
            votes, tokens = torch.ones_like(ids), max(ids.numel() // self.top_k, 1)
        else:
            is_token = mask[..., None] != 0
            shares, votes = shares.where(is_token, 0), is_token.expand_as(ids).long()
            tokens = is_token.sum().clamp(min=1)
        shares = shares.reshape(-1, self.num_experts)
        # Not bincount, which waits for the GPU to learn the size of its result.
        counts = ids.new_zeros(self.num_experts).scatter_add(0, ids.flatten(), votes.flatten())
        return (
            (counts / tokens * shares.sum(0)).sum() / tokens * self.num_experts * self.aux_loss_coef
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        """Keeps the selection bias in float32 when the module is cast."""
        before = self.e_score_correction_bias
        super()._apply(fn, *args, **kwargs)
        after = self.e_score_correction_bias
        if before is not None and after is not None and after.dtype != before.dtype:
            self.e_score_correction_bias = before.to(after.device)
        return self

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.num_experts}, top_k={self.top_k}, {self.scoring}"


def _check_mask(mask: Tensor, x: Tensor) -> None:
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a tensor, got {type(mask).__name__}")
    check_like("mask", mask, x.shape[:-1], x.device)
    if mask.is_floating_point():
        # An additive attention mask is 0 for the tokens, so it would keep only the padding.
        is_binary = ((mask == 0) | (mask == 1)).all()
        torch._assert_async(is_binary, "a float mask must be 1 for a token and 0 for padding")


def _normalized(scores: Tensor) -> Tensor:
    # Sigmoids can all underflow.
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)
