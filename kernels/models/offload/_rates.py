"""Times the link and the CPU. They share the host's memory, so they are timed side by side."""

import itertools
import statistics
from collections.abc import Sequence

import torch

from moekit.kernels.models.offload._hand_over import HandOver
from moekit.kernels.models.offload._lifetime import wait_for_stream
from moekit.kernels.models.offload._split import Rates
from moekit.kernels.models.offload._streaming import CpuLayer, Streamer

# The tokens of each expert in the two trials that a line is drawn through, and of the one without.
_FEW, _MANY, _IDLE = 16, 96, 1024
_ROUNDS = 5
# Enough to keep a thread busy, and few enough for a slow CPU to be timed soon.
_EXPERTS_A_THREAD = 4


def measure(
    layers: Sequence[CpuLayer], hand_over: HandOver, streamer: Streamer, like: torch.Tensor
) -> Rates:
    generator = torch.Generator(like.device).manual_seed(0)
    # Taking the layers in turn keeps their weights out of the CPU's cache.
    turns, copies = itertools.cycle(range(len(layers))), []

    def seconds_a_byte(tokens: int) -> float:
        layer = layers[index := next(turns)]
        experts = layer.experts
        used = layer.used[-_EXPERTS_A_THREAD * experts.pool.threads :] if tokens < _IDLE else [-1]
        x = like.new_empty(tokens, experts.hidden_size).normal_(generator=generator)
        ids = like.new_tensor(used, dtype=torch.int64).repeat(tokens, 1)
        slots = like.new_tensor([*range(experts.num_experts), -1], dtype=torch.int32)
        before = hand_over.server.busy_seconds
        copy = streamer.time_copy(next(turns))
        hand_over.run(index, x, ids, like.new_ones(ids.shape), slots)
        wait_for_stream(like.device)
        copies.append(copy())
        nbytes = len(used) * layer.expert_bytes if tokens < _IDLE else x.nbytes
        return (hand_over.server.busy_seconds - before) / nbytes

    rounds = [[seconds_a_byte(tokens) for tokens in (_FEW, _MANY, _IDLE)] for _ in range(_ROUNDS)]
    # Other work on the host only ever adds time, and at load there is some that will not last.
    low, high, token = (sorted(times)[1] for times in zip(*rounds, strict=True))
    multiply = max(high - low, 0) / (_MANY - _FEW)
    return Rates(statistics.median(copies), max(low - _FEW * multiply, 0), multiply, token)
