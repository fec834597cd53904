"""The GPU's side of a mailbox where Triton cannot run: copies, and a stream that waits for a word.

A graph can only write constants, so `asked` stays 1, and a request is made by clearing `answered`.
"""

import torch

from moekit.kernels.cpu_moe import Mailbox
from moekit.kernels.formats import DTYPE_CODES
from moekit.kernels.models.offload import _driver

_UNTIL_A_BIT_IS_SET = 2


class Client:
    """No server may have `box` yet."""

    def __init__(self, box: Mailbox, device: torch.device) -> None:
        self.box = box
        box.header[Mailbox.ASKED] = box.header[Mailbox.ANSWERED] = 1

    def send(
        self,
        layer: int,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        slots: torch.Tensor,
        first_slot: int,
    ) -> None:
        box, chosen = self.box, slots[ids]
        if first_slot:
            chosen.masked_fill_(chosen < first_slot, -1)
        self._wait()  # An earlier call may have been abandoned.
        for target, source in (box.x.view(x.dtype), x), (box.ids, chosen), (box.weights, weights):
            target[: source.numel()].copy_(source.flatten().to(target.dtype), non_blocking=True)
        words = Mailbox.LAYER, Mailbox.TOKENS, Mailbox.TOP_K, Mailbox.DTYPE, Mailbox.ANSWERED
        for word, value in zip(words, (layer, *ids.shape, DTYPE_CODES[x.dtype], 0), strict=True):
            self._on_stream("cuStreamWriteValue32_v2", word, value, 0)

    def receive(self, ticket: None, out: torch.Tensor, addend: torch.Tensor | None) -> None:
        self._wait()
        out.copy_(self.box.out.view(out.dtype)[: out.numel()].view_as(out), non_blocking=True)
        if addend is not None:
            out.add_(addend)

    def check(self) -> None:
        """This side finds no faults of its own."""

    def _wait(self) -> None:
        self._on_stream("cuStreamWaitValue32_v2", Mailbox.ANSWERED, 1, _UNTIL_A_BIT_IS_SET)

    def _on_stream(self, name: str, word: int, value: int, flags: int) -> None:
        stream = torch.cuda.current_stream().cuda_stream
        _driver.call(name, stream, self.box.header[word].data_ptr(), value, flags)
