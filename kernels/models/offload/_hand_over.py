"""Hands a layer's tokens to the CPU and takes their sum back, without Python waiting for either.

    GPU   send ---- the GPU's experts ---- receive: wait, then add
    CPU        \\--- the CPU's experts --------/

Both ends are on the current stream, so a CUDA graph replays them like any other work.
"""

import importlib
import warnings
from collections.abc import Callable, Sequence

import torch

from moekit.kernels.cpu_moe import CpuExperts, Mailbox, Server
from moekit.kernels.models.offload._lifetime import is_capturing, keep_for_streams

# A mailbox holds this many tokens of 16-bit values, with this many experts each.
_TOKENS, _TOP_K = 4096, 16

Meanwhile = Callable[[], torch.Tensor | None]


class HandOver:
    """The way from the current device to `layers`. The caller keeps its eager calls in order."""

    def __init__(self, layers: Sequence[CpuExperts], like: torch.Tensor) -> None:
        try:
            self._open("._by_kernels", layers, like)
        except Exception as error:  # Triton has many ways to miss a C compiler or refuse a GPU.
            if not like.is_cuda or isinstance(error, torch.OutOfMemoryError):
                raise
            reason = f"Triton cannot run here, so the CPU's experts take longer to reach: {error}"
            warnings.warn(reason, RuntimeWarning, stacklevel=2)
            self._open("._by_copies", layers, like)

    def _open(self, module: str, layers: Sequence[CpuExperts], like: torch.Tensor) -> None:
        client = importlib.import_module(module, __package__).Client
        sizes = 2 * _TOKENS * max(layer.hidden_size for layer in layers), _TOKENS * _TOP_K
        # Graphs have their own, since a replay can come between an eager call's two ends.
        boxes = [Mailbox(*sizes, pinned=like.is_cuda) for _ in range(2)]
        self._eager, self._captured = (client(box, like.device) for box in boxes)
        self.server = Server(layers, boxes)
        keep_for_streams(self, like.device, self.server)
        # A token with no expert compiles the kernels now, and shows that they run.
        ids = like.new_full((1, 1), -1, dtype=torch.int64)
        x = like.new_zeros(1, layers[0].hidden_size)
        self.run(0, x, ids, like.new_zeros(1, 1), ids[0].int())

    def run(
        self,
        layer: int,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        slots: torch.Tensor,
        first_slot: int = 0,
        meanwhile: Meanwhile = lambda: None,
    ) -> torch.Tensor:
        """The sum of a layer's experts from `first_slot` on, plus what `meanwhile` returns.

        `x` [T,H], `ids` and `weights` are contiguous. `slots` [E+1] gives each id's slot, or -1.
        """
        client = self._captured if is_capturing(x.device) else self._eager
        box, (tokens, hidden) = client.box, x.shape
        step = min(box.x.nbytes // (hidden * x.itemsize), box.ids.numel() // max(ids.shape[1], 1))
        out, addend = torch.empty_like(x), None

        def part(tensor: torch.Tensor, start: int) -> torch.Tensor:
            return tensor if tokens <= step else tensor[start : start + step]

        self.server.wake()
        for start in range(0, tokens, step):
            inputs = (part(tensor, start) for tensor in (x, ids, weights))
            ticket = client.send(layer, *inputs, slots, first_slot)
            if start == 0:
                addend = meanwhile()
            client.receive(
                ticket, part(out, start), addend if addend is None else part(addend, start)
            )
        return out

    def check(self) -> None:
        """Raises the first new failure among the calls that the GPU has finished."""
        for side in self.server, self._eager, self._captured:
            side.check()
