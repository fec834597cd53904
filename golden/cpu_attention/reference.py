"""Causal softmax attention in float64."""

import numpy as np

from moekit.golden.arrays import Array
from moekit.golden.compare import Tolerance

# For float32 arithmetic on the values that the cache holds. A logit's error becomes its weight's
# relative error, and a logit of up to 16 that is a sum of hundreds of products errs by about
# 2**-18. Rounding a query or a weight to 16 bits would cost 2**-12 or more.
TOLERANCE = Tolerance(row=2.0**-16, element=2.0**-14)


def attend(
    q: Array,
    keys: Array,
    values: Array,
    sequences: Array,
    positions: Array,
    *,
    scale: float,
    window: int | None = None,
    sinks: Array | None = None,
    mask: Array | None = None,
) -> Array:
    """`q` is `[queries, heads, dim]`; `keys` and `values` are `[batch, kv_heads, length, dim]`.

    A query sees the last `window` positions up to its own, less those where `mask[sequence]` is
    false. With none to see it gives zeros. A head's sink is a logit that has no value.
    """
    count, heads, key_dim = q.shape
    kv_heads = keys.shape[1]
    out = np.zeros((count, heads, values.shape[3]))
    sink_logits = np.full(heads, -np.inf) if sinks is None else sinks.astype(np.float64)
    for query, (sequence, position) in enumerate(zip(sequences, positions, strict=True)):
        seen = np.arange(max(position + 1 - window, 0) if window else 0, position + 1)
        if mask is not None:
            seen = seen[mask[sequence, seen].astype(bool)]
        if not seen.size:
            continue
        grouped = q[query].astype(np.float64).reshape(kv_heads, -1, key_dim)
        logits = scale * grouped @ keys[sequence][:, seen].astype(np.float64).swapaxes(1, 2)
        logits = np.concatenate([logits, sink_logits.reshape(kv_heads, -1, 1)], axis=2)
        weights = np.exp(logits - logits.max(axis=2, keepdims=True))
        weights /= weights.sum(axis=2, keepdims=True)
        attended = weights[..., :-1] @ values[sequence][:, seen].astype(np.float64)
        out[query] = attended.reshape(heads, -1)
    return out
