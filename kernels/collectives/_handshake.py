"""Makes sure that all ranks make the same call, before any sends data.

Given messages of unequal sizes, gloo aborts the process and NCCL hangs or corrupts memory. So every
call opens with a message of one fixed size, after which all ranks know whether to go on.
"""

import contextlib
import hashlib
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from moekit.kernels.collectives._link import Link

_VERSION = 1
# The call's digest, whether the rank refused it, two numbers, and the call or refusal in words.
_MESSAGE = struct.Struct("<8s?qq231s")
_MAX_LISTED = 4


class Greeting(NamedTuple):
    number: int
    flags: int


def describe(tensor: torch.Tensor, shape: Sequence[object] | None = None) -> str:
    sizes = ", ".join(map(str, tensor.shape if shape is None else shape))
    return f"{str(tensor.dtype).removeprefix('torch.')}[{sizes}] on {tensor.device.type}"


def agree(
    link: Link, call: str, beside: object, numbers: Sequence[int] | None = None, flags: int = 0
) -> list[Greeting]:
    """Raises ValueError on every rank unless all pass the same `call`.

    Also sends `numbers[r]` and `flags` to each rank r, and returns what each rank sent here.
    """
    messages = _exchange(link, call, beside, False, numbers, flags)
    for rank, (_, refused, _, _, text) in enumerate(messages):
        if refused:
            raise ValueError(f"rank {rank} refused its arguments: {_decode(text)}")
    if any(digest != messages[0][0] for digest, *_ in messages):
        first_rank: dict[bytes, int] = {}
        for rank, (digest, *_) in enumerate(messages):
            first_rank.setdefault(digest, rank)
        ranks = list(first_rank.values())[:_MAX_LISTED]
        calls = "; ".join(f"rank {rank} called {_decode(messages[rank][4])}" for rank in ranks)
        raise ValueError(f"the ranks disagree: {calls}")
    return [Greeting(number, flags) for _, _, number, flags, _ in messages]


@contextlib.contextmanager
def shared_refusal(link: Link, beside: object, *, enabled: bool = True) -> Iterator[None]:
    """Surrounds a rank's own checks. If one fails, the others hear of it in their `agree`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if enabled:
            _exchange(link, str(error), beside, True, None, 0)
        raise


def _exchange(
    link: Link, text: str, beside: object, refused: bool, numbers: Sequence[int] | None, flags: int
) -> list[tuple[bytes, bool, int, int, bytes]]:
    words = text.encode()
    digest = hashlib.blake2b(words, digest_size=8, salt=bytes([_VERSION])).digest()
    outgoing = bytearray().join(
        _MESSAGE.pack(digest, refused, number, flags, words)
        for number in numbers or [0] * link.size
    )
    send = torch.frombuffer(outgoing, dtype=torch.uint8).view(link.size, -1)
    send = send.to(link.control_device(beside))
    receive = torch.empty_like(send)
    link.all_to_all(send, receive)()
    return list(_MESSAGE.iter_unpack(receive.cpu().numpy().data))


def _decode(text: bytes) -> str:
    return text.rstrip(b"\0").decode(errors="ignore")
