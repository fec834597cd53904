"""Messages between the two processes: pickles over a socket, and tensors through shared memory.

A tensor crosses a chunk at a time, from the sender's device to the receiver's, so neither side
holds a copy of it on the host. The shared memory has two slots: one is filled while the other is
read.
"""

import contextlib
import io
import itertools
import mmap
import pickle
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from moekit.tools.verify.shared import tensors

_SLOTS = 2
_SLOT_BYTES = 16 << 20
_WORD = struct.Struct("<q")
# A word is the length of a pickle, or one of these.
_READY, _NO_ROOM = -1, -2


def pipe() -> tuple["Channel", "Channel"]:
    """Two connected ends, for two processes that are forked from this one."""
    left, right = socket.socketpair()
    slots = mmap.mmap(-1, _SLOTS * _SLOT_BYTES)
    return Channel(left, slots), Channel(right, slots)


class Channel:
    """The two ends take turns to send. Both methods raise EOFError if the other end has gone."""

    def __init__(self, connection: socket.socket, slots: mmap.mmap) -> None:
        self._socket, self._slots = connection, slots
        self._tried_pinning = False

    def close(self) -> None:
        self._socket.close()

    def send(self, message: Any) -> None:
        attached: list[torch.Tensor] = []

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> Any:
                if not tensors.is_dense(value):
                    return None
                attached.append(value.detach())
                return tuple(value.shape), value.stride(), value.dtype, value.device

        buffer = io.BytesIO()
        Pickler(buffer).dump(message)
        self._socket.sendall(_WORD.pack(buffer.tell()) + buffer.getvalue())
        if self._read_word() == _NO_ROOM:
            # The receiver has raised an error, which is its answer.
            return
        unread = 0
        for chunk, slot in self._chunks(attached):
            if unread == _SLOTS:
                self._wait()
                unread -= 1
            slot.copy_(chunk)
            self._write_word(_READY)
            unread += 1
        for _ in range(unread):
            self._wait()
        # A class is only freed by the cycle collector, and this one refers to the list.
        attached.clear()

    def receive(self) -> Any:
        """Tensors arrive with their strides, on the device that they were sent from."""
        attached: list[torch.Tensor] = []

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, layout: Any) -> torch.Tensor:
                shape, stride, dtype, device = layout
                attached.append(torch.empty_strided(shape, stride, dtype=dtype, device=device))
                return attached[-1]

        data = self._read(self._read_word())
        try:
            message = Unpickler(io.BytesIO(data)).load()
        except Exception:
            self._write_word(_NO_ROOM)
            raise
        self._write_word(_READY)
        for chunk, slot in self._chunks(attached):
            self._wait()
            tensors.overwrite(chunk, slot)
            self._write_word(_READY)
        attached.clear()
        return message

    def _chunks(self, values: Sequence[torch.Tensor]) -> Iterator[tuple[torch.Tensor, ...]]:
        """Each chunk, with a view of the slot through which it crosses."""
        memory = torch.frombuffer(self._slots, dtype=torch.uint8)
        slots = itertools.cycle(memory.split(_SLOT_BYTES))
        for value in values:
            if value.is_cuda and value.nbytes > _SLOT_BYTES and not self._tried_pinning:
                self._pin(memory, value.device)
            for [chunk] in tensors.chunks(value, limit=_SLOT_BYTES // value.itemsize):
                yield chunk, next(slots).view(chunk.dtype)[: chunk.numel()].view(chunk.shape)

    def _pin(self, memory: torch.Tensor, device: torch.device) -> None:
        """A GPU copies to and from pinned memory several times faster."""
        self._tried_pinning = True
        runtime = torch.cuda.cudart()
        if int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
            # The next launch reports the failure, and it must not be one of the candidate's.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)

    def _wait(self) -> None:
        if self._read_word() != _READY:
            raise EOFError

    def _write_word(self, word: int) -> None:
        self._socket.sendall(_WORD.pack(word))

    def _read_word(self) -> int:
        return int(_WORD.unpack(self._read(_WORD.size))[0])

    def _read(self, count: int) -> bytearray:
        data = bytearray(count)
        view = memoryview(data)
        while view:
            if not (received := self._socket.recv_into(view)):
                raise EOFError
            view = view[received:]
        return data
