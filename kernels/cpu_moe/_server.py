"""The thread that runs layers for a GPU. server.h has the protocol."""

from collections.abc import Sequence

import torch

from moekit.kernels._native import cpu_moe as _native
from moekit.kernels.cpu_moe._experts import CpuExperts


class Mailbox:
    """The memory of one request: `token_bytes` each way, and `choices` ids and routing weights."""

    # The words of `header`, as in server.h. Only the client uses the last.
    ASKED, LAYER, TOKENS, TOP_K, DTYPE, ANSWERED, FAULT = 0, 1, 2, 3, 4, 16, 32

    def __init__(self, token_bytes: int, choices: int, *, pinned: bool) -> None:
        def allocate(count: int, dtype: torch.dtype) -> torch.Tensor:
            return torch.empty(count, dtype=dtype, device="cpu", pin_memory=pinned)

        with torch.inference_mode(False):
            self.header = allocate(self.FAULT + 1, torch.int64).zero_()
            self.x, self.out = (allocate(token_bytes, torch.uint8) for _ in range(2))
            self.ids, self.weights = (
                allocate(choices, torch.int32),
                allocate(choices, torch.float32),
            )


class Server:
    """Answers the mailboxes for as long as it lives. A request names one of `layers` by index."""

    def __init__(self, layers: Sequence[CpuExperts], mailboxes: Sequence[Mailbox]) -> None:
        served = [
            _native.ServedLayer(one.native, one.max_len, one.tiling.native()) for one in layers
        ]
        boxes = [
            _native.Mailbox(
                *(tensor.data_ptr() for tensor in (box.header, box.x, box.out)),
                len(box.x),
                box.ids.data_ptr(),
                box.weights.data_ptr(),
                len(box.ids),
            )
            for box in mailboxes
        ]
        owners = tuple(layers), tuple(mailboxes)
        # A thread inherits its maker's CPUs, and OpenMP may have bound this one to a single core.
        self._native = layers[0].pool.submit(lambda: _native.Server(served, boxes, owners)).result()

    def wake(self) -> None:
        """Says that a request is coming."""
        self._native.wake()

    def check(self) -> None:
        """Raises the first error since the last check. That request was answered with NaN."""
        self._native.check()

    @property
    def busy_seconds(self) -> float:
        """The time spent in the layers so far."""
        return float(self._native.busy_seconds())
