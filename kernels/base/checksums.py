"""The checksums of packed files: XXH3, which runs as fast as memory is read.

They show damage and mix-ups. They are no defence against someone who alters a file on purpose.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
import xxhash

# The entry of a safetensors file's metadata that holds a JSON object of checksums, by name.
METADATA_KEY = "xxh3_64"
Hasher = xxhash.xxh3_64


def checksum(data: bytes | torch.Tensor) -> str:
    """Sixteen hexadecimal digits. A tensor must be contiguous, and on the CPU."""
    if isinstance(data, torch.Tensor):
        return Hasher(data.reshape(-1).view(torch.uint8).numpy().data).hexdigest()
    return Hasher(data).hexdigest()


def recorded_in(metadata: Mapping[str, Any]) -> dict[str, str]:
    try:
        recorded = json.loads(metadata[METADATA_KEY])
    except (KeyError, TypeError, ValueError):
        recorded = None
    if not isinstance(recorded, dict):
        raise ValueError("it is damaged: its checksums cannot be read")
    return recorded
