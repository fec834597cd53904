"""Whether a run of the whole-model benchmark fits in memory. The estimates err on the low side."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from moekit._machine import require_memory
from moekit.kernels.formats import WEIGHT_FORMATS

if TYPE_CHECKING:
    from moekit.bench.models.subject import Subject


@dataclasses.dataclass(frozen=True)
class Tokens:
    """The most of each kind in a run."""

    judged: int
    prompt: int
    depth: int
    decoded: int
    batch: int


def require_for_moekit(subject: "Subject", formats: Sequence[str | None], tokens: Tokens) -> int:
    """`formats` has one for each engine; all are alive at once. Returns the bytes needed."""
    # Engines that map the same packed files share them.
    held = set(formats) if subject.packed else formats
    weights = sum(subject.weight_bytes(WEIGHT_FORMATS[f or "int8"].bits) for f in held)
    length = tokens.depth + tokens.decoded
    cached = max(tokens.batch * length, tokens.prompt)
    values = max(tokens.batch * subject.cached_values(length), subject.cached_values(tokens.prompt))
    caches = len(formats) * (2 * values + 16 * cached)
    logits = 4 * subject.vocabulary * (tokens.judged + 2 * tokens.decoded + 2 * tokens.batch)
    purpose = f"{subject.name}, with {cached} cached and {tokens.judged} judged tokens,"
    require_memory(weights + caches + logits, purpose)
    return weights + caches + logits


def stock_obstacle(subject: "Subject", dtype: str, beside: int) -> str | None:
    """Why stock transformers cannot run next to `beside` bytes of moekit's, or None."""
    try:
        weights = subject.weight_bytes(32 if dtype == "float32" else 16)
        require_memory(beside + weights, "with moekit beside it, it")
    except MemoryError as error:
        return str(error)
    return None
