"""Messages between the two processes: pickles, each followed by its tensors' raw bytes."""

import io
import pickle
import socket
import struct
from typing import Any

import torch

from moekit.tools.verify.shared import tensors

_LENGTH = struct.Struct("<Q")


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def send(channel: socket.socket, message: Any) -> None:
    attached: list[torch.Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if not tensors.is_dense(value):
                return None
            attached.append(value)
            return value.dtype, tuple(value.shape), value.stride()

    buffer = io.BytesIO()
    Pickler(buffer).dump(message)
    channel.sendall(_LENGTH.pack(buffer.tell()) + buffer.getvalue())
    for tensor in attached:
        if tensor.numel():
            channel.sendall(
                _bytes_of(tensor.detach().resolve_conj().resolve_neg().contiguous().cpu())
            )


def receive(channel: socket.socket) -> Any:
    """Tensors arrive on the CPU, with their strides. Raises EOFError if the other end has gone."""

    def read_into(view: memoryview) -> None:
        while view:
            count = channel.recv_into(view)
            if not count:
                raise EOFError
            view = view[count:]

    def read(count: int) -> bytearray:
        data = bytearray(count)
        read_into(memoryview(data))
        return data

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, layout: Any) -> torch.Tensor:
            dtype, shape, stride = layout
            values = torch.empty(shape, dtype=dtype, device="cpu")
            if values.numel():
                read_into(_bytes_of(values))
            return values if values.stride() == stride else tensors.strided(values, stride)

    return Unpickler(io.BytesIO(read(*_LENGTH.unpack(read(_LENGTH.size))))).load()
