"""Lets the GPU run the next token's step while `generate` does its own work for this one.

`generate` waits for each token before it prepares the next step. Its stopping criteria see the
token earlier, as a tensor that the GPU has yet to fill, so one more criterion starts that step. The
next call takes the result only if its inputs turn out to be the same.
"""

import contextlib
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from moekit.kernels.models import offload
from moekit.kernels.models.graph import _capture
from moekit.kernels.models.graph._graph import Token
from moekit.kernels.models.native import _transformers

_thread = threading.local()


def wait_for_the_cpu(model: Any, device: torch.device) -> None:
    """Raises if its experts failed in the current stream's work."""
    offload.wait_for_stream(device)
    try:
        offload.check(model)
    except Exception:
        # A step that ran ahead may fail too, and must not be blamed on a later call.
        _capture.join(device)
        offload.wait_for_stream(device)
        with contextlib.suppress(Exception):
            offload.check(model)
        raise


class Ahead:
    """A stopping criterion that never stops. It lives as long as its call of `generate`."""

    def __init__(self, model: Any, settings: Any, has_cpu_experts: bool) -> None:
        self._model, self._device, self._settings = model, model.device, settings
        self._has_cpu_experts = has_cpu_experts
        self._last: Token | None = None
        # This keeps the buffers of a step that has been started.
        self._started: Token | None = None
        self._has_nan: Tensor | None = None
        _thread.criterion = weakref.ref(self)

    @staticmethod
    def of(model: Any) -> "Ahead | None":
        criterion: Ahead | None = getattr(_thread, "criterion", lambda: None)()
        return criterion if criterion and criterion._model is model else None

    def follow(self, token: Token, logits: Tensor) -> bool:
        """Notes a finished call. Returns whether this criterion will check the CPU's experts."""
        self._last = token
        if self._started is None or not token.ran_ahead:
            return False
        if self._has_cpu_experts and self._settings.do_sample:
            # A failure gives NaN. Sampling from that would end the CUDA context before the check.
            is_nan = logits.isnan()
            logits.masked_fill_(is_nan, 0)
            self._has_nan = None if self._settings.remove_invalid_values else is_nan.any()
        return True

    def __call__(self, ids: Tensor, scores: Any, **options: Any) -> bool:
        last, self._last = self._last, None
        # Other loops may stream a token before they ask the criteria, or call the model otherwise.
        if last and ids.shape[1] != self._settings.max_length and _transformers.is_sampling_loop():
            with _capture.LOCK:
                if last.start_next(ids):
                    self._started = last
        if self._has_cpu_experts:
            wait_for_the_cpu(self._model, self._device)
            if self._has_nan:
                raise RuntimeError("the logits hold NaN, so no token can be sampled from them")
        return False

    def __del__(self) -> None:
        if self._started:
            _capture.join(self._device)
