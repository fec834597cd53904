"""Runs transformers' server on a moekit model. It has no hook for this, so this uses its internals.

5.17 loads a model in its `ModelManager`. Later versions give a `ModelLoader` to a spawned process.
Both then call the model's `generate` for one request at a time.
"""

import logging
import threading
from typing import Any
from unittest import mock

from tqdm import tqdm

from moekit.kernels.models.serving._requests import load_for_requests
from moekit.kernels.models.serving._source import Source


class LoadError(ValueError):
    """Bad input to `load_model`. It leaves the model's process as text, under this name."""


def serve(source: Source, host: str, port: int, alias: str | None = None) -> None:
    """Serves until the process is told to stop. Requests name the model as `alias`, if given."""
    from transformers.utils.import_utils import is_serve_available

    if not is_serve_available():
        raise ImportError('serving needs the serve extra: pip install ".[serve]" in a clone')
    from transformers.cli.serve import Serve
    from transformers.cli.serving import model_manager

    name = alias or source.name
    settings = {"force_model": name, "host": host, "port": port}
    if not hasattr(model_manager, "ModelLoader"):
        manager = _manager(model_manager, source, name)
        with mock.patch.object(model_manager, "ModelManager", manager):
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
        # The server kills this process, which would leak the semaphore of tqdm's own lock.
        tqdm.set_lock(threading.RLock())
        try:
            return load_for_requests(self._source, ValueError), self._source.tokenizer
        except (ValueError, MemoryError, OSError) as error:
            # The command reports it in one line, and needs no traceback from this process.
            logging.disable(logging.ERROR)
            raise LoadError(str(error) or "out of memory") from error


def _manager(module: Any, source: Source, served: str) -> type:
    from fastapi import HTTPException

    def bad_request(message: str) -> Exception:
        return HTTPException(400, message)

    model = load_for_requests(source, bad_request)

    class Manager(module.ModelManager):
        def load_model_and_processor(self, name: str, *others: Any, **options: Any) -> Any:
            if name != self.process_model_name(served):
                raise bad_request(f"this server runs only {served}")
            if report := options.get("progress_callback"):
                report({"status": "ready", "model": name, "cached": True})
            return model, source.tokenizer

        def get_gen_models(self) -> list[dict[str, Any]]:
            return [{"id": served, "object": "model", "created": 0, "owned_by": ""}]

    return Manager
