"""Hands a layer's tokens to the CPU and takes their sum back, without Python waiting for either.

    GPU   send ---- the GPU's experts ---- receive: wait, then add
    CPU        \\--- the CPU's experts --------/

Both ends are kernels on the current stream, so a CUDA graph replays them like any other.
"""

import importlib
from collections.abc import Callable, Sequence

import torch

from moekit.kernels.cpu_moe import CpuExperts, Mailbox, Server
from moekit.kernels.formats import DTYPE_CODES
from moekit.kernels.gpu_moe.triton.launch import launch
from moekit.kernels.models.offload._lifetime import is_capturing, keep_for_streams

# A mailbox holds this many tokens of 16-bit values, with this many experts each.
_TOKENS, _TOP_K = 4096, 16
# For more values than this, copying gets a launch of its own, apart from asking and from waiting.
_FEW_VALUES = 1 << 15
# Reads across the link are slow to return, so it takes this many programs to fill it.
_PROGRAMS = 256
# The server always answers, so this only frees the GPU of a process that is stuck.
_TIMEOUT_SECONDS = 600


class _Client:
    """A mailbox, and the count of its requests on the GPU."""

    def __init__(self, hidden: int, device: torch.device) -> None:
        self.box = Mailbox(2 * _TOKENS * hidden, _TOKENS * _TOP_K, pinned=device.type == "cuda")
        with torch.inference_mode(False):
            self.issued = torch.zeros(1, dtype=torch.int64, device="cpu").to(device)
        self.views = {
            type: (self.box.x.view(type), self.box.out.view(type)) for type in DTYPE_CODES
        }
        self.words = self.box.header.numpy()


class HandOver:
    """The way from one GPU to `layers`. The caller keeps its eager calls in order."""

    def __init__(self, layers: Sequence[CpuExperts], device: torch.device) -> None:
        # Only a GPU needs Triton.
        self._kernels = importlib.import_module("._kernels", __package__)
        hidden = max(layer.hidden_size for layer in layers)
        # Graphs have their own, since a replay can come between an eager call's two kernels.
        self._eager, self._captured = clients = [_Client(hidden, device) for _ in range(2)]
        self.server = Server(layers, [client.box for client in clients])
        keep_for_streams(self, device, self.server)

    def run(
        self,
        layer: int,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        slots: torch.Tensor,
        first_slot: int = 0,
        meanwhile: Callable[[], torch.Tensor | None] = lambda: None,
    ) -> torch.Tensor:
        """The sum of a layer's experts from `first_slot` on, plus what `meanwhile` returns.

        `x` [T,H], `ids` and `weights` are contiguous. `slots` [E] gives each id's slot, or -1.
        """
        client = self._captured if is_capturing(x.device) else self._eager
        (tokens, hidden), top_k = x.shape, ids.shape[1]
        step = min(len(client.views[x.dtype][0]) // hidden, len(client.box.ids) // max(top_k, 1))
        out, addend = torch.empty_like(x), None
        ticket = torch.empty(1, dtype=torch.int64, device=x.device)
        self.server.wake()
        for start in range(0, tokens, step):
            part = slice(start, start + step)
            inputs = (x, ids, weights) if tokens <= step else (x[part], ids[part], weights[part])
            self._send(client, ticket, layer, *inputs, slots, first_slot)
            if start == 0:
                addend = meanwhile()
            if tokens <= step:
                self._receive(client, ticket, out, addend)
            else:
                self._receive(client, ticket, out[part], None if addend is None else addend[part])
        return out

    def check(self) -> None:
        """Raises the first new failure among the calls that the GPU has finished."""
        self.server.check()
        for client in self._eager, self._captured:
            if fault := client.words[Mailbox.FAULT]:
                client.words[Mailbox.FAULT] = 0
                raise RuntimeError(
                    f"they did not answer the GPU in {_TIMEOUT_SECONDS} seconds"
                    if fault == self._kernels.TIMED_OUT
                    else "two CUDA graphs of one model ran at once: replay them on one stream"
                )

    def _send(
        self,
        client: _Client,
        ticket: torch.Tensor,
        layer: int,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        slots: torch.Tensor,
        first_slot: int,
    ) -> None:
        box, sizes = client.box, (x.numel(), ids.numel())
        targets = client.views[x.dtype][0], box.ids, box.weights
        tensors = x, ids, weights, slots, *targets, box.header, client.issued, ticket
        request = slots.numel(), first_slot, layer, *ids.shape, DTYPE_CODES[x.dtype]
        if x.numel() > _FEW_VALUES:
            launch(self._kernels.send, _PROGRAMS, tensors, (*sizes, *request), (), 4, 1)
            sizes = 0, 0
        launch(self._kernels.send, 1, tensors, (*sizes, *request), (), 4, 1)

    def _receive(
        self, client: _Client, ticket: torch.Tensor, out: torch.Tensor, addend: torch.Tensor | None
    ) -> None:
        sources = out if addend is None else addend, client.views[out.dtype][1]
        tensors = out, *sources, client.box.header, client.issued, ticket
        values, adds, seconds = out.numel(), int(addend is not None), _TIMEOUT_SECONDS
        if values > _FEW_VALUES:
            # One program waits, since the polls of many would take the link from streamed experts.
            launch(self._kernels.receive, 1, tensors, (0, adds, seconds), (), 4, 1)
            seconds = 0
        programs = min(-(-values // self._kernels.BLOCK), _PROGRAMS)
        launch(self._kernels.receive, programs, tensors, (values, adds, seconds), (), 4, 1)
