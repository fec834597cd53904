"""The results of a calibration so far, in a folder that outlives an interruption.

Each module's strips have a file. `state` holds the inputs' fingerprint, the checksums of those
files, the number of finished decoder layers, and the output of the last of them. It is written
last, so a layer that was cut short is simply done again.
"""

import contextlib
import fcntl
import io
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from moekit import _files
from moekit.kernels.base.checksums import checksum

_STATE = "state"
_CHECKSUM_BYTES = len(checksum(b""))


class Progress:
    def __init__(self, folder: Path, fingerprint: str) -> None:
        self._folder, self._fingerprint = folder, fingerprint
        self._checksums: dict[str, str] = {}
        self.layers, self.output = 0, None
        if (folder / _STATE).exists() and (problem := self._resume()):
            warnings.warn(f"calibration starts again, because {folder} {problem}", stacklevel=2)

    def _resume(self) -> str | None:
        data = (self._folder / _STATE).read_bytes()
        recorded, data = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if recorded != checksum(data).encode():
            return "is damaged"
        fingerprint, checksums, layers, output = _decode(data)
        if fingerprint != self._fingerprint:
            return "was made from other inputs"
        for name, wanted in checksums.items():
            path = self._folder / name
            if not path.is_file() or checksum(path.read_bytes()) != wanted:
                return "is damaged"
        self._checksums, self.layers, self.output = checksums, layers, _decode(output)
        return None

    def save(self, name: str, strips: Any) -> None:
        data = _encode(strips)
        _files.write(self._folder / name, data)
        self._checksums[name] = checksum(data)

    def load(self, name: str) -> Any:
        """None for a module that was not calibrated."""
        return _decode((self._folder / name).read_bytes()) if name in self._checksums else None

    def finish_layer(self, output: Any) -> None:
        self.layers += 1
        # The output is decoded only once the fingerprint shows that its device is here.
        data = _encode((self._fingerprint, self._checksums, self.layers, _encode(output)))
        _files.write(self._folder / _STATE, checksum(data).encode() + data)


def _encode(content: Any) -> bytes:
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue()


def _decode(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True)


@contextlib.contextmanager
def open_progress(destination: Path, fingerprint: str) -> Iterator[Progress]:
    """The folder lies beside `destination`, and is removed once the block ends without an error."""
    destination = destination.resolve()
    folder = destination.with_name(f"{destination.name}.moekit-calibration")
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"another process is calibrating {destination}") from None
        yield Progress(folder, fingerprint)
        shutil.rmtree(folder)
