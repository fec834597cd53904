"""The turns of `moekit chat`: each answer goes to standard output, and its speed to the other."""

import signal
import sys
import time
from typing import Any

import jinja2
import transformers
from torch import Tensor

from moekit.kernels.models.serving import PrefixCache, Source, room_to_answer, sampling


class _Printer(transformers.TextStreamer):
    """Prints an answer and times its tokens. As a stopping criterion, it ends it after Ctrl-C."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []
        self.is_interrupted = False

    def __call__(self, ids: Tensor, scores: Any, **options: Any) -> bool:
        self.times.append(time.perf_counter())
        return self.is_interrupted

    def interrupt(self, number: int, frame: Any) -> None:
        self.is_interrupted = True
        if not self.times:  # A long prompt must not run to its end. This gives up the cache.
            raise KeyboardInterrupt


class Conversation:
    def __init__(
        self, source: Source, system: str | None, max_tokens: int, temperature: float | None
    ) -> None:
        self._source, self._max_tokens, self._sampling = source, max_tokens, sampling(temperature)
        model = source.load()
        self._device, self._cache = model.device, PrefixCache(model)
        self._opening = [{"role": "system", "content": system}] if system else []
        self.clear()

    def clear(self) -> None:
        self._messages = self._opening

    def answer(self, prompt: str) -> bool:
        """Returns False if Ctrl-C cut the answer short. What was said until then is remembered."""
        start, tokenizer = time.perf_counter(), self._source.tokenizer
        messages = [*self._messages, {"role": "user", "content": prompt}]
        try:
            inputs = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            ).to(self._device)
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template refuses these messages: {error}") from error
        length, printer = inputs["input_ids"].shape[1], _Printer(tokenizer)
        room = room_to_answer(length, self._max_tokens, self._source.context)
        previous = signal.signal(signal.SIGINT, printer.interrupt)
        try:
            sequences = self._cache.generate(
                inputs["input_ids"],
                attention_mask=inputs["attention_mask"],
                max_new_tokens=room,
                streamer=printer,
                stopping_criteria=[printer],
                **self._sampling,
            )
        except KeyboardInterrupt:
            print()
            return False
        finally:
            signal.signal(signal.SIGINT, previous)
        text = tokenizer.decode(sequences[0, length:], skip_special_tokens=True)
        self._messages = [*messages, {"role": "assistant", "content": text}]
        first, last, count = printer.times[0], printer.times[-1], len(printer.times)
        speed = f", {(count - 1) / (last - first):.1f} tokens/s" if count > 1 else ""
        print(
            f"[{length} prompt tokens, {self._cache.reused} from the cache, {first - start:.2f} s; "
            f"{count} generated{speed}]",
            file=sys.stderr,
        )
        return not printer.is_interrupted
