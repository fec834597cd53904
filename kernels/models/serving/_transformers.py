"""Runs transformers' server on a moekit model. It has no hook for this, so this uses its internals.

5.17 loads a model in its `ModelManager`. Later versions give a `ModelLoader` to a spawned process.
Both then call the model's `generate` for one request at a time.
"""

import copy
import logging
import sys
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from moekit.kernels.models.serving._answer import Answer
from moekit.kernels.models.serving._prefix_cache import PrefixCache
from moekit.kernels.models.serving._source import Source, room_to_answer

_DEFAULT_TOKENS = 1024  # The server's own, which a request's `generation_config` can erase.
# Where a prompt is split can change its rounding. Unrelated clients share a template's first
# tokens, and their answers must not depend on who came before.
_SHORTEST_PREFIX = 128


class LoadError(ValueError):
    """Bad input to `load_model`. It leaves the model's process as text, under this name."""


def serve(source: Source, host: str, port: int) -> None:
    """Serves until the process is told to stop."""
    from transformers.utils.import_utils import is_serve_available

    if not is_serve_available():
        raise ImportError('serving needs the serve extra: pip install ".[serve]" in a clone')
    from transformers.cli.serve import Serve
    from transformers.cli.serving import model_manager

    settings = {"force_model": source.name, "host": host, "port": port}
    if not hasattr(model_manager, "ModelLoader"):
        with mock.patch.object(model_manager, "ModelManager", _manager(model_manager, source)):
            Serve(**settings)
        return
    try:
        with mock.patch.object(model_manager, "ModelLoader", _loader(model_manager, source)):
            Serve(**settings, max_model_len=source.context)
    except RuntimeError as error:
        kind, _, message = str(error).partition(": ")
        if kind == LoadError.__name__:
            raise LoadError(message) from None
        raise


def _loader(module: Any, source: Source) -> type:
    class Loader(module.ModelLoader):
        def __new__(cls, **settings: Any) -> Any:
            return _Loader(source)  # A local class could not be sent to the model's process.

    return Loader


class _Loader:
    def __init__(self, source: Source) -> None:
        self._source = source

    def load_config(self, model_id: str) -> tuple[Any, Any]:
        return self._source.config, self._source.generation_config

    def load_processor(self, model_id: str) -> Any:
        return self._source.tokenizer

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> tuple[Any, Any]:
        try:
            return _for_requests(self._source, ValueError), self._source.tokenizer
        except (ValueError, MemoryError, OSError) as error:
            # The command reports it in one line, and needs no traceback from this process.
            logging.disable(logging.ERROR)
            raise LoadError(str(error) or "out of memory") from error


def _manager(module: Any, source: Source) -> type:
    from fastapi import HTTPException

    def bad_request(message: str) -> Exception:
        return HTTPException(400, message)

    model = _for_requests(source, bad_request)

    class Manager(module.ModelManager):
        def load_model_and_processor(self, name: str, *others: Any, **options: Any) -> Any:
            if name != self.process_model_name(source.name):
                raise bad_request(f"this server runs only {source.name}")
            if report := options.get("progress_callback"):
                report({"status": "ready", "model": name, "cached": True})
            return model, source.tokenizer

        def get_gen_models(self) -> list[dict[str, Any]]:
            return [{"id": source.name, "object": "model", "created": 0, "owned_by": ""}]

    return Manager


def _for_requests(source: Source, bad_request: Any) -> Any:
    """The model, with a `generate` that keeps to the context, cuts stop strings and reuses keys."""
    model = source.load()
    cache = PrefixCache(model, _SHORTEST_PREFIX)

    def generate(input_ids: Tensor, streamer: Any = None, **options: Any) -> Tensor:
        def take(name: str) -> Any:
            """5.17 gives a request's settings as one object, and later versions one by one."""
            settings = options.get("generation_config")
            value = options.pop(name, getattr(settings, name, None))
            if settings is not None:
                setattr(settings, name, None)
            return value

        if settings := options.get("generation_config"):
            options["generation_config"] = copy.copy(settings)  # The server reads its own later.
        # `Answer` finds the stop strings.
        options.pop("tokenizer", None)
        stops, wanted = take("stop_strings") or [], take("max_new_tokens")
        stops = [stops] if isinstance(stops, str) else stops
        try:
            if not input_ids.numel():
                raise ValueError("the prompt is empty")
            if not (isinstance(stops, list) and all(isinstance(s, str) and s for s in stops)):
                raise ValueError(f"stop must be strings that are not empty, got {stops!r}")
            wanted = _DEFAULT_TOKENS if wanted is None else wanted
            room = room_to_answer(input_ids.shape[1], wanted, source.context)
            answer = Answer(source.tokenizer, stops, streamer)
            criteria = [*options.pop("stopping_criteria", ()), answer]
            cache.generate(
                input_ids,
                **options,
                max_new_tokens=room,
                streamer=answer,
                stopping_criteria=criteria,
            )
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
