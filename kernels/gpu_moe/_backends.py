"""The table of the expert layer's back ends, and the choice among them."""

import functools
import importlib
from typing import Protocol, cast

from torch import Tensor

from moekit.kernels.gpu_moe import triton
from moekit.kernels.gpu_moe._routing import Routing
from moekit.kernels.gpu_moe.cuda import _decode, _hopper

# In order of preference: the function that says why a back end declines a call, and the module of
# its `Gemms`. One that the caller named declines only what it cannot do, not what it does slowly.
_BACKENDS = {
    "decode": (_decode.declines, None),
    "hopper": (_hopper.declines, ".cuda._hopper"),
    "triton": (triton.declines, ".triton._gemms"),
    "torch": (lambda *_: None, "._torch_gemms"),
}


def choose(name: str | None, gate_up: Tensor, down: Tensor, ids: Tensor, keep: bool) -> str:
    """Returns `name`, or else the first back end that takes the call. `keep` asks for gradients."""
    if name is not None and name not in tuple(_BACKENDS):
        raise ValueError(f"backend must be one of {', '.join(_BACKENDS)}; got {name!r}")
    for backend in _BACKENDS if name is None else (name,):
        if not (reason := _BACKENDS[backend][0](gate_up, down, ids, keep, name is not None)):
            return backend
    raise ValueError(f"the {name} back end {reason}")


@functools.cache
def load_gemms(backend: str) -> "Gemms":
    return cast(Gemms, importlib.import_module(str(_BACKENDS[backend][1]), __package__))


class Gemms(Protocol):
    """The grouped GEMMs. A result has a sorted row per slot; rows of no expert are undefined."""

    def up(
        self,
        x: Tensor,
        gate_up: Tensor,
        bias: Tensor | None,
        routing: Routing,
        activation: str,
        keep: bool,
    ) -> tuple[Tensor, Tensor]:
        """Returns the activations and, if `keep`, the pre-activations in the back end's layout."""

    def project(
        self,
        inputs: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        routing: Routing,
        transpose: bool,
    ) -> Tensor:
        """Multiplies each row by its expert's matrix, or by its transpose."""

    def activation_grad(
        self,
        dy: Tensor,
        down: Tensor,
        pre: Tensor,
        weights: Tensor,
        routing: Routing,
        activation: str,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gradient of `pre`, the weighted activations and the gradient of `weights`."""

    def weight_grad(
        self, by_token: Tensor, by_row: Tensor, routing: Routing, transpose: bool
    ) -> Tensor:
        """Returns `by_token[tokens].T @ by_row` over each expert's rows, or its transpose."""
