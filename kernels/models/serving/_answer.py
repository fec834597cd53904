"""An answer's tokens on their way to a client, cut before a stop string as OpenAI's are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Answer:
    """Both the streamer and a stopping criterion of one call of `generate`.

    It passes tokens on to `streamer`, but holds back those that may begin a stop string.
    """

    def __init__(self, tokenizer: Any, stops: Sequence[str], streamer: Any = None) -> None:
        self._tokenizer, self._stops, self._streamer = tokenizer, stops, streamer
        self.tokens: list[int] = []
        # What the streamer raised, which is how the server says that its client has left.
        self.error: Exception | None = None
        self._sent, self._has_prompt, self._has_stopped = 0, False, False

    def __call__(self, ids: Tensor, scores: Any, **options: Any) -> bool:
        return self._has_stopped or self.error is not None

    def put(self, value: Tensor) -> None:
        if not self._has_prompt:
            self._has_prompt = True
            if self._streamer:
                self._streamer.put(value)
            return
        if self._has_stopped:
            return
        self.tokens += value.flatten().tolist()
        if self._stops:
            text = self._text(self.tokens)
            if starts := [text.index(stop) for stop in self._stops if stop in text]:
                self._has_stopped = True
                self._cut(text[: min(starts)])
            elif self._may_begin_a_stop(text):
                return
        self._send()

    def end(self) -> None:
        self._send()
        if self._streamer and self.error is None:
            self._streamer.end()

    def _text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _may_begin_a_stop(self, text: str) -> bool:
        beginnings = (stop[:length] for stop in self._stops for length in range(1, len(stop)))
        return text.endswith(("\N{REPLACEMENT CHARACTER}", *beginnings))

    def _cut(self, text: str) -> None:
        while len(self.tokens) > self._sent and not text.startswith(self._text(self.tokens)):
            self.tokens.pop()
        # A stop string may begin inside a token, whose first part then needs tokens of its own.
        rest = text[len(self._text(self.tokens)) :]
        whole = self.tokens + self._tokenizer.encode(rest, add_special_tokens=False)
        if self._text(whole) == text:
            self.tokens = whole

    def _send(self) -> None:
        new, self._sent = self.tokens[self._sent :], len(self.tokens)
        if self._streamer and new and self.error is None:
            try:
                self._streamer.put(torch.tensor(new))
            except Exception as error:  # Ending `generate` in order keeps the cache.
                self.error = error
