"""How far one model's predictions are from another's."""

from collections.abc import Sequence

import torch

from moekit.bench.harness.stats import standard_error

# Neighbouring tokens share their context and so their errors. Runs of this many nearly do not.
_RUN_TOKENS = 32


def by_token(reference: torch.Tensor, logits: torch.Tensor) -> dict[str, torch.Tensor]:
    """KL(reference || logits) in nats, and whether the likeliest tokens agree, for [T,V] logits."""
    # Made first: a small result for each run would pin the freed temporaries in glibc's heap.
    kl = torch.empty(len(reference), dtype=torch.float64)
    runs = (tensor.split(_RUN_TOKENS) for tensor in (reference, logits, kl))
    for wanted, got, result in zip(*runs, strict=True):
        wanted, got = wanted.double().log_softmax(-1), got.double().log_softmax(-1)
        result.copy_((wanted.exp() * (wanted - got)).sum(-1))
    agreement = reference.argmax(-1) == logits.argmax(-1)
    return {"kl": kl, "top1_agreement": agreement.double()}


def joined(parts: Sequence[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Several results of `by_token` as one."""
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def summarize(
    result: dict[str, torch.Tensor], peer: dict[str, torch.Tensor] | None = None
) -> dict[str, float | None]:
    """Means with standard errors. The difference from a peer is taken token by token."""
    series = result if peer is None else {**result, "kl_minus_peer": result["kl"] - peer["kl"]}
    summary: dict[str, float | None] = {}
    for name, values in series.items():
        runs = values.tensor_split(max(len(values) // _RUN_TOKENS, 1))
        summary[name] = float(values.mean())
        summary[f"{name}_standard_error"] = standard_error([float(run.mean()) for run in runs])
    return summary


def exceeds(kl: torch.Tensor, limit: float) -> bool:
    """Whether the tokens' mean is not finite, or is over `limit` by two standard errors."""
    margin = 2 * (standard_error(kl.tolist()) or 0) if kl.isfinite().all() else torch.nan
    return not float(kl.mean()) - margin <= limit
