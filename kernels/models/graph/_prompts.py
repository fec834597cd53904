"""Graphs of short prompts, for which the host takes longer to launch kernels than they run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moekit.kernels.gpu_decoder import GpuDecoder, Prompt
from moekit.kernels.models.graph import _capture

MAX_TOKENS = 1024
_MIN_TOKENS, _STEP = 8, 128


def padded_length(tokens: int) -> int:
    """A power of two up to 128, and a multiple of it above."""
    return min(max(1 << (tokens - 1).bit_length(), _MIN_TOKENS), -(-tokens // _STEP) * _STEP)


class PromptGraphs:
    """A graph for each padded length of one sequence. They all share their memory.

    The padding follows the prompt, so causal attention hides it.
    """

    def __init__(self, decoder: GpuDecoder, angles: int, device: torch.device) -> None:
        self._decoder, self._device = decoder, device
        self._replays: dict[int, Callable[[], None]] = {}
        self._pool = _capture.Pool()
        kind: dict[str, Any] = {"dtype": decoder.ops.dtype, "device": device}
        with torch.inference_mode(False):
            self._x, self._y = torch.zeros(2, 1, MAX_TOKENS, decoder.hidden, **kind)
            self._angles = torch.zeros(2, 1, MAX_TOKENS, angles, device=device, dtype=torch.float32)
            self._cache = [
                torch.empty(len(decoder.cache_shapes), 1, heads, MAX_TOKENS, size, **kind)
                for heads, size in decoder.cache_shapes[0]
            ]

    @staticmethod
    def suit(decoder: GpuDecoder, x: Tensor) -> bool:
        return len(x) == 1 and x.shape[1] <= MAX_TOKENS and len(set(decoder.cache_shapes)) == 1

    def run(self, x: Tensor, cos: Tensor, sin: Tensor, prompt: Prompt) -> Tensor:
        """As `GpuDecoder.hidden_states`, for an empty cache and no mask."""
        tokens, length = x.shape[1], padded_length(x.shape[1])
        self._pool.take(self._device)
        for own, given in zip((self._x, *self._angles), (x, cos, sin), strict=True):
            own[:, :tokens] = given
        # Equal tokens mostly choose the same experts, so they add little to read.
        self._x[:, tokens:length] = 0
        if length not in self._replays:
            with torch.inference_mode(False), torch.no_grad():
                self._replays[length], _ = _capture.capture(
                    lambda _: self._step(length), self._device, self._pool
                )
        self._replays[length]()
        _capture.join(self._device)
        if prompt.append:
            keys, values = (t[..., :tokens, :].clone().unbind() for t in self._cache)
            for index, pair in enumerate(zip(keys, values, strict=True)):
                prompt.append(*pair, index)
        return self._y[:, :tokens].clone()

    def _step(self, length: int) -> None:
        def keep(keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
            for own, new in zip(self._cache, (keys, values), strict=True):
                own[index, :, :, :length] = new
            return keys, values

        x, cos, sin = (t[:, :length] for t in (self._x, *self._angles))
        self._y[:, :length] = self._decoder.hidden_states(x, cos, sin, Prompt(1, keep))
