"""What a run will measure, and whether that fits this machine."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

from moekit._cli import UsageError
from moekit._machine import require_memory
from moekit.bench.harness import ceilings, display, machine
from moekit.bench.peers.engine import Setup, Variants
from moekit.bench.shapes import Shape
from moekit.kernels.cpu_moe import packed_nbytes

# Tiny layers would need thousands of copies to leave the cache, and would never be used that way.
_MAX_AUTOMATIC_LAYERS = 64


@dataclasses.dataclass(frozen=True)
class Plan:
    formats: Sequence[str]
    token_counts: Sequence[int]
    routings: Sequence[str]
    isas: Sequence[str | None]
    layer_count: int | None
    max_len: int
    tiles: Mapping[str, int]
    autotune: bool
    peers: Mapping[str, Callable[[Setup], Variants]]
    peer_threads: Sequence[int]

    def layers(self, shape: Shape, format: str, *, real_routing: bool = False) -> int:
        """Enough layers that a weight has left the cache by the time it is used again."""
        if self.layer_count:
            return self.layer_count
        nbytes = layer_nbytes(shape, format)
        wanted = ceilings.uncached_bytes() / nbytes
        if real_routing:  # Neighbouring tokens may choose the same experts.
            one_token = nbytes * shape.top_k / shape.num_experts
            wanted = max(wanted, 2 * machine.cpu_cache_bytes() / one_token)
        return min(math.ceil(wanted), _MAX_AUTOMATIC_LAYERS)

    def threads_for_peers(self, threads: int) -> list[int]:
        """Some peers need spare cores, and some are faster on one thread of each core."""
        if self.peer_threads:
            return list(self.peer_threads)
        return sorted({threads, threads - 2, threads // 2}) if threads >= 4 else [threads]

    def require_memory(self, name: str, shape: Shape, format: str, layers: int) -> None:
        """For moekit alone: a peer that does not fit beside it is skipped."""
        tokens = max(self.token_counts)
        weights = len(self.isas) * layers * layer_nbytes(shape, format)
        # The routing draws, and x with an output for each layer and the check's copies.
        batches = tokens * (8 * shape.num_experts + 2 * shape.hidden_size * (layers + 4))
        chunk = min(tokens, self.max_len) * shape.top_k
        scratch = 4 * chunk * (shape.hidden_size + shape.intermediate_size)
        reference = 8 * shape.weights_per_expert * min(machine.usable_cpus(), shape.top_k)
        needed = weights + batches + scratch + reference + ceilings.uncached_bytes()
        advice = f"{display.size(weights)} is weights; lower --expert_num, --layer_num or --qlen"
        require_memory(needed, f"{name} ({shape}) in {format} at {tokens} tokens", advice=advice)


def layer_nbytes(shape: Shape, format: str) -> int:
    try:
        return packed_nbytes(format, shape.num_experts, shape.hidden_size, shape.intermediate_size)
    except ValueError as error:
        raise UsageError(f"no layer can have {shape}: {error}") from error
