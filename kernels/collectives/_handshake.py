"""Makes sure that all ranks make the same call, before any can receive more than it expects.

Given a message that is too long, gloo aborts the process, and NCCL hangs or corrupts memory. So the
first message of every call starts with a header, and has a buffer that is long enough.
"""

import contextlib
import functools
import hashlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moekit.kernels.base.torch import modes
from moekit.kernels.collectives import planning
from moekit.kernels.collectives._link import Link, Wait, background
from moekit.kernels.collectives.wire_formats import new_packets, packet_bytes

# Change it with the packets' layout or the plan.
_VERSION = 1
_HEADER = struct.Struct("<8s?qq231s")
_MAX_LISTED = 4
_EMPTY = torch.empty(0, device="cpu")
# `planning.overlap` has two chunks of one buffer under way, or three chunks of two.
_LIVE_BUFFERS = {"gather": 2, "slices": 6}


class Header(NamedTuple):
    digest: bytes
    refused: bool
    number: int
    flags: int
    encoded: bytes  # The start of the call, or of the reason for refusing it.

    @property
    def text(self) -> str:
        return self.encoded.rstrip(b"\0").decode(errors="ignore")


def describe(tensor: Tensor, shape: Sequence[object] | None = None) -> str:
    sizes = ", ".join(map(str, tensor.shape if shape is None else shape))
    return f"{str(tensor.dtype).removeprefix('torch.')}[{sizes}] on {tensor.device.type}"


def agree(
    link: Link, call: str, beside: object, numbers: Sequence[int] | None = None, flags: int = 0
) -> list[Header]:
    """Raises ValueError on every rank unless all pass the same `call`.

    Also sends `numbers[r]` and `flags` to each rank r, and returns what each rank sent here.
    """
    outgoing = [_pack(call, False, number, flags) for number in numbers or [0] * link.size]
    return _check_agreement(_exchange(link, outgoing, link.control_device(beside)))


def agree_and_send(
    link: Link, call: str, rows: Tensor, counts: list[int], flags: int
) -> tuple[list[Header], Tensor]:
    """`agree`, and an all-to-all of uint8 rows, `counts[r]` of them to rank r.

    Over gloo's sends, rows that fit travel behind the header, which saves a round trip.
    """
    if not link.is_direct(rows):
        headers = agree(link, call, rows, counts, flags)
        arriving = [header.number for header in headers]
        arrived = rows.new_empty(sum(arriving), rows.shape[1])
        link.uneven_all_to_all(rows, arrived, counts, arriving)()
        return headers, arrived

    inbox, outbox = _scratch(link)[:2]
    incoming, outgoing = inbox.numpy(), outbox.numpy()

    def fits_after_header(part: Tensor, peer: int) -> bool:
        return peer != link.rank and _HEADER.size + part.numel() <= inbox.shape[1]

    sends, messages = list(rows.split(counts)), []
    for peer, part in enumerate(sends):
        outgoing[peer].data[: _HEADER.size] = _pack(call, False, counts[peer], flags)
        end = _HEADER.size
        if fits_after_header(part, peer):
            end += part.numel()
            outgoing[peer, _HEADER.size : end], sends[peer] = part.numpy().ravel(), _EMPTY
        messages.append(outbox[peer, :end])
    link.exchange(messages, inbox.unbind(), opening=True)()
    headers = _check_agreement(_unpack(link, inbox, outgoing[link.rank, : _HEADER.size].tobytes()))

    arriving = [header.number for header in headers]
    arrived = rows.new_empty(sum(arriving), rows.shape[1])
    receives = list(arrived.split(arriving))
    for peer, part in enumerate(receives):
        if fits_after_header(part, peer):
            part.numpy().ravel()[:] = incoming[peer, _HEADER.size : _HEADER.size + part.numel()]
            receives[peer] = _EMPTY
    link.exchange(sends, receives, own=True)()
    return headers, arrived


@contextlib.contextmanager
def shared_refusal(link: Link, beside: object, *, enabled: bool = True) -> Iterator[None]:
    """Surrounds a rank's own checks. If one fails, the others' handshakes fail too."""
    try:
        link.check_timeout()
        yield
    except Exception as error:
        if enabled:
            refusal = link, [_pack(str(error), True)] * link.size, link.control_device(beside)
            if modes.is_intercepted():
                # A tracer or transform would fail on the exchange, but sees only this thread.
                background("refusal").submit(_exchange, *refusal).result()
            else:
                _exchange(*refusal)
        raise


class Channel:
    """The exchanges of one all-reduce, which the ranks agree on unless `call` is None.

    Over gloo's sends, a message may be shorter than its buffer. There the header travels in front
    of the first packet, which saves a round trip.
    """

    def __init__(self, link: Link, call: str | None, x: Tensor, plan: planning.Plan) -> None:
        self.rank, self.size, self._width = link.rank, link.size, plan.width
        self._link, self._device, self._direct = link, x.device, link.is_direct(x)
        self._slots = itertools.cycle(range(_LIVE_BUFFERS[plan.algorithm]))
        self._unsent: bytes | None = None
        self._pending_check: Wait | None = None
        if call is not None and self._direct and x.numel():
            self._unsent = _pack(call, False)
        elif call is not None:
            agree(link, call, x)

    def packets(self) -> Tensor:
        """A packet for each rank. The first exchange must receive into the first that is taken."""
        if not self._direct:
            return new_packets(self.size, self._width, self._device)
        rows = _scratch(self._link)[next(self._slots)]
        return rows[:, _HEADER.size : _HEADER.size + packet_bytes(self._width)]

    def all_to_all(self, outbox: Tensor, inbox: Tensor, *, own: bool) -> Wait:
        if self._unsent is None:
            self._finish_handshake()
            return self._link.all_to_all(outbox, inbox, own=own)
        return self._open(self._with_header(outbox).unbind(), own)

    def all_gather(self, rows: Tensor) -> Wait:
        if self._unsent is None:
            self._finish_handshake()
            return self._link.all_gather(rows)
        return self._open(self._with_header(rows[self.rank : self.rank + 1]).unbind() * self.size)

    def _with_header(self, packets: Tensor) -> Tensor:
        assert self._unsent is not None
        shape = packets.shape[0], _HEADER.size + packets.shape[1]
        framed = packets.as_strided(
            shape, packets.stride(), packets.storage_offset() - _HEADER.size
        )
        framed.numpy()[:, : _HEADER.size] = np.frombuffer(self._unsent, np.uint8)
        return framed

    def _open(self, messages: Sequence[Tensor], own: bool = False) -> Wait:
        link, header = self._link, self._unsent
        assert header is not None
        inbox = _scratch(link)[0]
        wait = link.exchange(messages, inbox.unbind(), opening=True)
        if own:
            inbox[link.rank, : len(messages[link.rank])] = messages[link.rank]

        def check() -> None:
            wait()
            _check_agreement(_unpack(link, inbox, header))

        self._unsent, self._pending_check = None, check
        return self._finish_handshake

    def _finish_handshake(self) -> None:
        check, self._pending_check = self._pending_check, None
        if check:
            check()


def _scratch(link: Link) -> Sequence[Tensor]:
    """Buffers with a row for each rank, which holds the longest message that any call can send."""
    capacity = _HEADER.size + packet_bytes(planning.widest(link.size, "cpu"))
    return _buffers(link.identity, link.size, capacity)


# Kept between calls, because fresh pages cost more than filling them does.
@functools.lru_cache(maxsize=8)
def _buffers(owner: object, rows: int, capacity: int) -> Sequence[Tensor]:
    with torch.inference_mode(False):
        shape = max(_LIVE_BUFFERS.values()), rows, capacity
        return torch.empty(shape, dtype=torch.uint8, device="cpu").unbind()


def _pack(text: str, refused: bool, number: int = 0, flags: int = 0) -> bytes:
    encoded = text.encode()
    digest = hashlib.blake2b(encoded, digest_size=8, salt=bytes([_VERSION])).digest()
    return _HEADER.pack(digest, refused, number, flags, encoded)


def _unpack(link: Link, rows: Tensor, own: bytes) -> list[Header]:
    return [
        Header._make(_HEADER.unpack_from(own if rank == link.rank else row.data))
        for rank, row in enumerate(rows.cpu().numpy())
    ]


def _exchange(link: Link, outgoing: list[bytes], device: torch.device) -> list[Header]:
    send = torch.frombuffer(bytearray().join(outgoing), dtype=torch.uint8).view(link.size, -1)
    send = send.to(device)
    if link.is_direct(send):
        receive = _scratch(link)[0]
        link.exchange(send.unbind(), receive.unbind(), opening=True)()
    else:
        receive = torch.empty_like(send)
        link.all_to_all(send, receive)()
    return _unpack(link, receive, outgoing[link.rank])


def _check_agreement(headers: list[Header]) -> list[Header]:
    first_to_call: dict[bytes, int] = {}
    for rank, header in enumerate(headers):
        if header.refused:
            raise ValueError(f"rank {rank} refused its arguments: {header.text}")
        first_to_call.setdefault(header.digest, rank)
    if len(first_to_call) > 1:
        ranks = list(first_to_call.values())[:_MAX_LISTED]
        calls = "; ".join(f"rank {rank} called {headers[rank].text}" for rank in ranks)
        raise ValueError(f"the ranks disagree: {calls}")
    return headers
