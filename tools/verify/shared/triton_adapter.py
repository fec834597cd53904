"""Every patch to Triton's internals. With them its interpreter runs kernels written for a GPU."""

import collections
import contextlib
import functools
import importlib
import sys
from typing import Any

import ml_dtypes
import numpy as np
import torch

_LIBDEVICE = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "sqrt", "rsqrt", "erf"),
    *("erfc", "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
    *("abs", "floor", "ceil", "trunc", "fmod"),
)

launches: collections.Counter[str] = collections.Counter()


def load() -> None:
    importlib.import_module("triton.runtime.interpreter")
    adapt()


def adapt() -> None:
    """Call before running the user's code. Does nothing until the interpreter has been loaded."""
    if module := sys.modules.get("triton.runtime.interpreter"):
        _adapt(module)


@functools.cache
def _adapt(module: Any) -> None:
    launch = module.GridExecutor.__call__

    def counted_launch(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        launches[self.fn.__name__] += 1
        with np.errstate(all="ignore"):
            return launch(self, *arguments, **keywords)

    module.GridExecutor.__call__ = counted_launch
    # Autotuning needs a GPU's clock. With all times equal, it takes the first configuration.
    autotuner: Any = sys.modules["triton.runtime.autotuner"].Autotuner
    autotuner._bench = lambda *arguments, **keywords: [0.0, 0.0, 0.0]
    for patch in (patch_loop_bounds, _patch_bfloat16, _patch_libdevice):
        # Most kernels need none of these, so another Triton may go without. A test reports that.
        with contextlib.suppress(AttributeError, ImportError):
            patch(module)


@functools.cache
def patch_loop_bounds(module: Any) -> None:
    """The interpreter calls int() on a one-element array, which NumPy 2.4 refuses."""
    patch_tensor = module._patch_lang_tensor

    def patch_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    module._patch_lang_tensor = patch_index


def _patch_libdevice(module: Any) -> None:
    """The interpreter has none of the GPU's mathematical library."""

    def interpreted(function: Any) -> Any:
        def call(*values: Any) -> Any:
            blocks = [value for value in values if isinstance(value, module.tl.tensor)]
            like = max(blocks, key=lambda block: block.handle.data.size)
            arrays = [v.handle.data if isinstance(v, module.tl.tensor) else v for v in values]
            data = function(*(torch.tensor(getattr(a, "value", a)) for a in arrays)).numpy()
            handle = module.TensorHandle(data.astype(like.handle.data.dtype), like.dtype.scalar)
            return module.tl.tensor(handle, like.type)

        return call

    functions = {name: getattr(torch, name) for name in _LIBDEVICE} | {
        "fast_expf": torch.exp,
        "fast_logf": torch.log,
        "fast_dividef": torch.div,
        "rint": torch.round,
        "nearbyint": torch.round,
    }
    for package in ("triton.language.extra", "triton.language.extra.cuda"):
        library = importlib.import_module(f"{package}.libdevice")
        for name, function in functions.items():
            setattr(library, name, interpreted(function))


def _patch_bfloat16(module: Any) -> None:
    """The interpreter computes on bfloat16's bits as integers, and truncates where GPUs round."""
    builder, handle, tl = module.InterpreterBuilder, module.TensorHandle, module.tl
    binary, dot, cast = builder.binary_op, builder.create_dot, builder.cast_impl

    def widen(value: Any) -> Any:
        if value.dtype.scalar != tl.bfloat16:
            return value
        return handle(value.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)

    def narrow(data: Any) -> Any:
        return handle(data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)

    def binary_op(self: Any, left: Any, right: Any, op: Any) -> Any:
        result = binary(self, widen(left), widen(right), op)
        rounded = left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return narrow(result.data) if rounded else result

    def cast_impl(self: Any, value: Any, dtype: Any) -> Any:
        wide = widen(value)
        return narrow(wide.data) if dtype.scalar == tl.bfloat16 else cast(self, wide, dtype)

    builder.binary_op, builder.cast_impl = binary_op, cast_impl
    builder.create_dot = lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
    builder.get_bf16 = lambda self, value: narrow(np.array([value]))
