"""Takes the place of a GPU model's `forward`, and sends each call the fastest way that is right."""

import contextlib
import inspect
import re
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moekit.kernels.models._reference import ModelReference
from moekit.kernels.models.graph import _cache, _capture, _graph
from moekit.kernels.models.graph._ahead import Ahead, wait_for_the_cpu
from moekit.kernels.models.graph._plan import Plan
from moekit.kernels.models.graph._steps import FusedStep, Output
from moekit.kernels.models.native import _calls, _transformers
from moekit.kernels.models.native._snapshot import torch_is_watching

# Tests run all of this on the CPU, with their own capture.
_DEVICE_TYPE = "cuda"


@contextlib.contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """torch prefers it on recent GPUs, but it builds a plan for each new length."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _tokens_of(named: dict[str, Any], device: torch.device) -> Tensor | None:
    """The ids or the embeddings, unless the call is one for transformers to judge."""
    ids, embeddings = named.get("input_ids"), named.get("inputs_embeds")
    x, dimensions = (ids, 2) if embeddings is None else (embeddings, 3)
    if (ids is None) == (embeddings is None) or type(x) is not Tensor:
        return None
    return x if x.device == device and x.dim() == dimensions and x.numel() else None


class _Failure(str):
    """Why a capture failed, with the line of the model's code that it had reached."""


def _failure_of(error: Exception) -> _Failure:
    frames = [
        f
        for f in traceback.extract_tb(error.__traceback__)
        if "transformers" in Path(f.filename).parts
    ]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return _Failure(re.split(r"\n|\. ", str(error))[0] + place)


class Forward:
    def __init__(self, reference: ModelReference) -> None:
        self._model, model = reference, reference()
        signature = inspect.signature(type(model).forward)
        self.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])
        self._parameters = list(self.__signature__.parameters)
        self._cache_name = _transformers.cache_name(type(model).forward)
        self._warned: set[str] = set()
        self._forget()

    def _forget(self) -> None:
        self._plan: Plan | None = None
        self._contexts = _cache.Contexts()
        # Why a capture failed. The model's code would fail in the same way again.
        self._failure = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self._model,)

    def apply(self, *arguments: Any, **options: Any) -> Any:
        """In place of `_apply`, so that nothing holds the old tensors when the model is moved."""
        model = self._model()
        self._forget()
        return type(model)._apply(model, *arguments, **options)

    def stopping_criteria(self, *arguments: Any, **options: Any) -> Any:
        model = self._model()
        criteria, settings = _transformers.stopping_criteria(model, *arguments, **options)
        with _capture.LOCK:
            if (plan := self.plan(model)).device.type == _DEVICE_TYPE:
                criteria.append(Ahead(model, settings, plan.has_cpu_experts))
        return criteria

    def plan(self, model: Any) -> Plan:
        if self._plan is None or not self._plan.holds(model):
            self._plan = Plan(model)
        return self._plan

    def status(self) -> str:
        model = self._model()
        with _capture.LOCK:
            if (plan := self.plan(model)).device.type != _DEVICE_TYPE:
                return ""
            if reason := self._obstacle(plan, {}) or self._failure:
                return f"no CUDA graph, since {reason}"
            with _without_cudnn_attention():
                if isinstance(plan.step(model), FusedStep):
                    return "CUDA graph of the fused step"
            return f"CUDA graph of its own modules; no fused step, since {plan.unfused}"

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        model = self._model()
        if torch_is_watching() or _is_capturing():
            return type(model).forward(model, *arguments, **options)
        if model.training and torch.is_grad_enabled():
            # Gradient checkpointing runs layers again later, and must meet the same attention.
            return type(model).forward(model, *arguments, **options)
        with _capture.LOCK, _without_cudnn_attention():
            plan, named = self.plan(model), _calls.by_name(self._parameters, arguments, options)
            x = _tokens_of(named, plan.device) if plan.device.type == _DEVICE_TYPE else None
            done = reason = None
            if x is not None:
                done, reason = self._run(model, plan, named, x)
            if done is None:
                _capture.join(plan.device)
                result = type(model).forward(model, *arguments, **options)
            else:
                (kind, fields), cache = done
                result = kind(**fields, **{self._cache_name: cache})
                if not named.get("return_dict", plan.settings["return_dict"]):
                    result = result.to_tuple()
            # Only now is it known that the call was not simply wrong.
            if isinstance(reason, _Failure):
                self._failure = reason
        if reason and reason not in self._warned:
            self._warned.add(reason)
            message = f"decoding without a CUDA graph, which is several times slower: {reason}"
            warnings.warn(message, stacklevel=4)
        return result

    def _obstacle(self, plan: Plan, named: dict[str, Any]) -> str:
        """Why the call must run in transformers."""
        if plan.obstacle or plan.hooks:
            return plan.obstacle or "a module is hooked"
        for name in _calls.OUTPUTS:
            if named.get(name, plan.settings[name]):
                return f"{name} is set"
        if torch.is_autocast_enabled(plan.device.type):
            return "autocast is on"
        embeddings = named.get("inputs_embeds")
        is_tracked = embeddings is not None and embeddings.requires_grad and torch.is_grad_enabled()
        return "the call needs gradients" if is_tracked or plan.needs_gradients() else ""

    def _run(
        self, model: Any, plan: Plan, named: dict[str, Any], x: Tensor
    ) -> tuple[tuple[Output, Any] | None, str | None]:
        """Returns the output and the cache unless transformers must run, and why no graph did."""
        cache = named.get("cache")
        is_token = cache is not None and x.shape[1] == 1
        if obstacle := self._obstacle(plan, named) or plan.step(model).declines(named):
            return None, obstacle if is_token else None
        step = plan.step(model)
        reason = self._failure if is_token else None
        if is_token and not reason:
            try:
                layers, length = _cache.growing_layers(cache, len(x))
                _check_mask(named.get("attention_mask"), len(x), length)
            except ValueError as error:
                layers, reason = {}, str(error)
            if layers:
                context = self._contexts.bind(layers, x.device, len(x), length + 1, step.slack)
                try:
                    output, token = _graph.run_token(
                        model, step, plan.version(), named, context, length
                    )
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # Whatever it was, transformers may be able to run.
                    reason = _failure_of(error)
                else:
                    ahead = Ahead.of(model)
                    is_followed = ahead and ahead.follow(token, output[1]["logits"])
                    if plan.has_cpu_experts and not is_followed:
                        wait_for_the_cpu(model, x.device)
                    for layer in layers.values():
                        layer.advance()
                    return (output, cache), None
        _capture.join(x.device)
        _cache.release(cache)
        return step.prompt(model, named) if isinstance(step, FusedStep) else None, reason


def _check_mask(mask: Any, batch: int, length: int) -> None:
    if mask is not None and (type(mask) is not Tensor or mask.shape != (batch, length + 1)):
        raise ValueError("the attention mask is not one of padding")


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def install(model: Any) -> None:
    """Also describes and checks the model, which would otherwise delay its first token."""
    _transformers.stop_switching_experts(model)
    forward = Forward(ModelReference(model))
    model.forward, model.extra_repr, model._apply = forward, forward.status, forward.apply
    setattr(model, _transformers.STOPPING_CRITERIA, forward.stopping_criteria)
    forward.status()
