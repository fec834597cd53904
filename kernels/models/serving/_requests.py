"""A `generate` that reads a request's settings as OpenAI's API means them."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moekit.kernels.models.serving._answer import Answer
from moekit.kernels.models.serving._prefix_cache import PrefixCache
from moekit.kernels.models.serving._source import Source, room_to_answer, sampling

_DEFAULT_TOKENS = 1024  # The server's own, which a request's `generation_config` can erase.
# Where a prompt is split can change its rounding. Unrelated clients share a template's first
# tokens, and their answers must not depend on who came before.
_SHORTEST_PREFIX = 128


def load_for_requests(source: Source, bad_request: Callable[[str], Exception]) -> Any:
    """The model, with a `generate` that keeps to the context, cuts stop strings and reuses keys."""
    model = source.load()
    cache = PrefixCache(model, _SHORTEST_PREFIX)

    def generate(input_ids: Tensor, streamer: Any = None, **options: Any) -> Tensor:
        try:
            stops = _translate(options, input_ids.shape[1], source.context)
            answer = Answer(source.tokenizer, stops, streamer)
            options["stopping_criteria"] = [*options.get("stopping_criteria", ()), answer]
            cache.generate(input_ids, **options, streamer=answer)
        except ValueError as error:
            raise bad_request(str(error)) from error
        print(
            f"{input_ids.shape[1]} prompt tokens, {cache.reused} from the cache; "
            f"{len(answer.tokens)} generated",
            file=sys.stderr,
            flush=True,
        )
        if answer.error:
            raise answer.error
        return torch.cat([input_ids, input_ids.new_tensor([answer.tokens])], dim=1)

    model.generate = generate
    return model


def _translate(options: dict[str, Any], prompt_tokens: int, context: int | None) -> list[str]:
    """Rewrites the server's options for `generate`, and returns the stop strings, for `Answer`."""
    # 5.17 gives a request's settings as one object, which it reads again later.
    if (settings := copy.copy(options.get("generation_config"))) is not None:
        options["generation_config"] = settings

    def put(name: str, value: Any) -> None:
        (options if settings is None else vars(settings))[name] = value

    def get(name: str) -> Any:
        return options.get(name, getattr(settings, name, None))

    if not prompt_tokens:
        raise ValueError("the prompt is empty")
    if get("num_return_sequences") not in (None, 1):
        raise ValueError("num_return_sequences must be 1: send a request for each answer")
    stops = get("stop_strings") or []
    stops = [stops] if isinstance(stops, str) else stops
    if not (isinstance(stops, list) and all(isinstance(stop, str) and stop for stop in stops)):
        raise ValueError(f"stop must be strings that are not empty, got {stops!r}")
    put("stop_strings", None)
    options.pop("tokenizer", None)
    wanted = _DEFAULT_TOKENS if get("max_new_tokens") is None else get("max_new_tokens")
    put("max_new_tokens", room_to_answer(prompt_tokens, wanted, context))
    for name, value in sampling(get("temperature")).items():
        put(name, value)
    if isinstance(biases := get("sequence_bias"), dict):  # Clients send integers, such as -100.
        put("sequence_bias", {tokens: float(bias) for tokens, bias in biases.items()} or None)
    return stops
