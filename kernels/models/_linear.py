"""The linear layers that stand in for a model's dense ones.

Once the experts are quantised, attention and the output head are most of what a decoded token
reads. `WideningLinear` keeps their weights in the checkpoint's bf16 and widens them as they are
read, which halves that and loses nothing. `PackedLinear` quantises them.
"""

import collections
import copy
import inspect
import re
import sys
from typing import Any, NoReturn

import torch
import torch.nn.functional as F

from moekit.kernels.base.cpu import CpuPool
from moekit.kernels.base.torch import modes, ops
from moekit.kernels.cpu_matmul import PackedMatrix, multiply_plain
from moekit.kernels.models._narrow import NarrowParameter, narrowed
from moekit.kernels.models._read_only import ReadOnlyWeight, WatchedParameter

# Models only call these. Some others have their weight read, and must keep its type.
_NAMES = frozenset(
    {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"}
    | {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "in_proj_qkvz"}
)
# With more, widening the weights for torch's matrix product pays.
_STREAMED_TOKENS = 24
_WIDENED_VALUES = 1 << 22
_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _refuse_to_pickle(layer: Any) -> NoReturn:
    raise TypeError("a model from load_model cannot be pickled: store it with `moekit pack`")


def _ordinary_copy(layer: torch.nn.Linear, memo: dict[int, Any]) -> torch.nn.Linear:
    """peft copies a layer in order to train or overwrite it."""
    clone = torch.nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    weight = layer.weight
    if isinstance(weight, NarrowParameter):
        clone.weight = torch.nn.Parameter(weight.to(torch.float32, copy=True), requires_grad=False)
    elif isinstance(weight, ReadOnlyWeight):
        clone.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    else:
        clone.weight = copy.deepcopy(weight, memo)
    clone.bias = copy.deepcopy(layer.bias, memo)
    return clone.train(layer.training)


class WideningLinear(torch.nn.Linear):
    """Multiplies by `matrix`, which is `weight` unless that is tied to a float32 embedding.

    An edit is never rounded: a weight that is written to becomes float32 first.
    """

    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.nn.Parameter | None,
        pool: CpuPool,
        tied: torch.nn.Parameter | None = None,
    ) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.register_parameter("bias", bias)
        self._pool = pool
        # The tied weight, its state, and its values in that state, in bf16 if they fit.
        self._copy: tuple[torch.Tensor, tuple[int, int], torch.Tensor] | None = None
        if tied is None:
            self.weight = NarrowParameter(weight, requires_grad=False)
        else:
            tied.__class__ = WatchedParameter
            self.weight, self._copy = tied, (tied, (tied._version, tied.data_ptr()), weight)

    @property
    def matrix(self) -> torch.Tensor:
        """Whoever keeps it must check that it is still this one."""
        weight = self.weight
        if self._copy is None or weight is not self._copy[0]:
            return weight
        if (state := (weight._version, weight.data_ptr())) != self._copy[1]:
            narrow = narrowed(weight.detach())
            self._copy = weight, state, weight if narrow is None else narrow
        return self._copy[2]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight, bias, is_traced = self.weight, self.bias, modes.is_intercepted()
        # A graph could not notice an edit of a tied weight, so it does not use the copy.
        matrix = weight if is_traced or weight.requires_grad else self.matrix
        if input.requires_grad or weight.requires_grad or not _fits(input, matrix):
            return F.linear(input, weight.to(input.dtype), bias)
        if is_traced:
            pool = ops.in_graph(self._pool.handle)
            y: torch.Tensor = torch.ops.moekit.widening_linear(pool, input, matrix)
        else:
            y = _linear(self._pool, input, matrix)
        return y if bias is None else y.add_(bias)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.nn.Linear:
        return _ordinary_copy(self, memo)

    __getstate__ = _refuse_to_pickle


def _fits(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """The model may have been moved or cast since it was loaded."""
    return (
        x.dtype is torch.float32
        and weight.dtype is torch.bfloat16
        and x.is_cpu
        and weight.is_cpu
        and weight.is_contiguous()
        and x.shape[-1] == weight.shape[1]
    )


def _linear(pool: CpuPool, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    x, columns = x.resolve_neg().contiguous(), weight.shape[1]
    if x.numel() <= _STREAMED_TOKENS * columns:
        return multiply_plain(pool, x, weight)
    step = max(_WIDENED_VALUES // columns, 1)
    parts = [_float32_product(x, part.float()) for part in weight.split(step)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def _float32_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    # F.linear would use MKL, which runs at half oneDNN's speed on AMD's AVX-512 CPUs.
    if _HAS_ONEDNN and torch.backends.mkldnn.enabled:
        y: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        return y
    return F.linear(x, weight)


ops.define(
    "widening_linear(Tensor pool, Tensor x, Tensor weight) -> Tensor",
    _linear,
    lambda x, weight: x.new_empty((*x.shape[:-1], weight.shape[0])),
)


def _typed_by_weight(model: torch.nn.Module) -> set[str]:
    """The layers to whose weight's type the model's code casts its activations."""
    owners = {sys.modules[type(module).__module__] for module in model.modules()}
    code = (inspect.getsource(o) for o in owners if o.__name__.startswith("transformers.models."))
    return {name for text in code for name in re.findall(r"\.(\w+)\.weight\.dtype", text)}


def narrowable_linears(model: torch.nn.Module) -> list[str]:
    listed = _NAMES - _typed_by_weight(model)
    names = (name for name, module in model.named_modules() if type(module) is torch.nn.Linear)
    return [name for name in names if name.rpartition(".")[2] in listed]


def tied_parameters(model: torch.nn.Module) -> set[torch.nn.Parameter]:
    uses = collections.Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    return {parameter for parameter, count in uses.items() if count > 1}


def narrow_linears(model: torch.nn.Module, pool: CpuPool) -> None:
    """Replaces each listed float32 layer whose values all fit bf16."""
    shared = tied_parameters(model)
    for name in narrowable_linears(model):
        layer = model.get_submodule(name)
        weight = layer.get_parameter("weight")
        if (narrow := narrowed(weight.detach())) is not None:
            tied = weight if weight in shared else None
            model.set_submodule(name, WideningLinear(narrow, layer._parameters["bias"], pool, tied))


class PackedLinear(torch.nn.Linear):
    """Multiplies by `matrix`, and adds `bias`.

    `weight` is normally a read-only view of the packed values. If a parameter is assigned to it, as
    a tied embedding is, that stays exact and `matrix` is packed again whenever it has changed.
    """

    _expanded: torch.Tensor

    def __init__(
        self,
        matrix: PackedMatrix,
        bias: torch.nn.Parameter | None,
        dtype: torch.dtype,
        tied: torch.nn.Parameter | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)
        self.out_features, self.in_features = matrix.shape
        self._matrix, self._handle = matrix, ops.new_handle(self)
        self._packed_from: tuple[torch.Tensor | None, int] = None, 0
        self.register_parameter("bias", bias)
        # The weights, once the model is moved off the CPU. Until then it only keeps their type.
        self.register_buffer(
            "_expanded", torch.empty(0, dtype=dtype, device="cpu"), persistent=False
        )
        if tied is not None:
            self.weight = tied
            self._packed_from = tied, tied._version

    @property
    def matrix(self) -> PackedMatrix:
        """Whoever keeps it must check that it is still this one."""
        weight, (source, version) = self._parameters.get("weight"), self._packed_from
        if weight is not None and (weight is not source or weight._version != version):
            old = self._matrix
            self._matrix = PackedMatrix(weight.detach(), old.format, pool=old.pool)
            self._packed_from = weight, weight._version
        return self._matrix

    def __getattr__(self, name: str) -> Any:
        if name != "weight" or name in self._parameters:
            return super().__getattr__(name)
        matrix, like = self._matrix, self._expanded
        return ReadOnlyWeight(lambda: matrix.dequantize().to(like), matrix.shape, like)

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        """`pipeline` moves a model to the GPU if there is one, and the packed product cannot go."""
        super()._apply(*arguments, **options)
        self._expand()
        return self

    def _expand(self) -> None:
        like = self._expanded
        needed = not like.is_cpu and "weight" not in self._parameters
        self._expanded = self._matrix.dequantize().to(like) if needed else like.new_empty(0)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            return super().__setattr__(name, value)
        if type(value) not in (torch.nn.Parameter, WatchedParameter) or value.is_inference():
            raise TypeError(
                "a packed dense layer's weight can only be replaced by a torch.nn.Parameter that "
                f"was made outside inference mode, got {type(value).__name__}"
            )
        value.__class__ = WatchedParameter
        self.out_features, self.in_features = value.shape
        self._parameters[name] = value
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.nn.Linear:
        return _ordinary_copy(self, memo)

    __getstate__ = _refuse_to_pickle

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        if "weight" not in self._parameters and prefix + "weight" in state:
            state, old = dict(state), self._matrix
            weight = state.pop(prefix + "weight").detach()
            if weight.shape != old.shape:
                raise RuntimeError(
                    f"{prefix}weight has shape {[*weight.shape]}, not {[*old.shape]}"
                )
            self._matrix = PackedMatrix(weight.float().cpu(), old.format, pool=old.pool)
            self._expand()
        super()._load_from_state_dict(state, prefix, *others)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self._matrix.format}"

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight, bias = self._parameters.get("weight"), self._parameters["bias"]
        if not input.is_cpu or (weight is not None and weight.requires_grad):
            return F.linear(input, self._expanded if weight is None else weight, bias)
        if modes.is_intercepted() or input.requires_grad:
            modes.refuse_tangents("a packed dense layer has no forward-mode derivative", input)
            rows = self.out_features if weight is None else weight.shape[0]
            y: torch.Tensor = torch.ops.moekit.packed_linear(
                ops.in_graph(self._handle), input, rows
            )
        else:
            y = self.matrix(input)
        return y if bias is None else y.add_(bias)


def _fake_product(x: torch.Tensor, width: int) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], width))


def _remember(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.columns = inputs[1].shape[-1]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor, None]:
    (handle,) = ctx.saved_tensors
    return None, torch.ops.moekit.packed_linear_backward(handle, gradient, ctx.columns), None


ops.define(
    "packed_linear(Tensor layer, Tensor x, int rows) -> Tensor",
    lambda layer, x, rows: layer.matrix(x.detach()),
    _fake_product,
    differentiable=True,
)
ops.define(
    "packed_linear_backward(Tensor layer, Tensor gradient, int columns) -> Tensor",
    lambda layer, gradient, columns: (gradient.float() @ layer.matrix.dequantize()).to(gradient),
    _fake_product,
)
torch.library.register_autograd("moekit::packed_linear", _backward, setup_context=_remember)
