"""Keeps the host's threads and memory for as long as work that is queued on a GPU needs them."""

import os
import weakref

import torch

_retired: list[tuple[torch.device, object]] = []


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def wait_for_stream(device: torch.device) -> None:
    """Sleeps until the current stream is done. Spinning would take a core from the pool."""
    if device.type == "cuda":
        finished = torch.cuda.Event(blocking=True)
        finished.record(torch.cuda.current_stream(device))
        finished.synchronize()


def keep_for_streams(owner: object, device: torch.device, needed: object) -> None:
    """Keeps `needed` until `owner` has gone, or Python exits, and the device has then caught up."""
    if device.type == "cuda":
        weakref.finalize(owner, _retire, os.getpid(), device, needed)


def _retire(process: int, device: torch.device, needed: object) -> None:
    _retired.append((device, needed))
    # A forked child cannot use CUDA, and waiting would break a capture. A later call frees these.
    if process == os.getpid() and not is_capturing(device):
        while _retired:
            device, needed = _retired.pop()
            torch.cuda.synchronize(device)
