"""Runs a function on local ranks, or on those that torchrun started."""

import datetime
import logging
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import (
    ProcessExitedException,
    ProcessRaisedException,
    start_processes,
)

from moekit import _machine
from moekit._cli import UsageError, WrongResult
from moekit.bench.harness.devices import Device

# The least that a forked rank does not share with its parent.
_RANK_BYTES = 64 * 2**20


def run(
    work: Callable[[Device], None], ranks: int, device_type: str, backend: str, timeout: int
) -> None:
    if backend == "nccl" and device_type != "cuda":
        raise UsageError("--backend=nccl needs --device=cuda")

    def join(local_rank: int, local_ranks: int, **rendezvous: Any) -> None:
        device = _device(device_type, backend, local_rank, local_ranks)
        if backend == "nccl":
            rendezvous["device_id"] = device.device
        dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout), **rendezvous)
        work(device)
        dist.destroy_process_group()

    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        join(int(os.getenv("LOCAL_RANK", "0")), int(os.getenv("LOCAL_WORLD_SIZE", "1")))
        return

    _machine.require_memory(ranks * _RANK_BYTES, f"--ranks={ranks}")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    refusals = multiprocessing.get_context("fork").SimpleQueue()
    # It warns of each rank that it stops after another has failed.
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)

    def local_rank(rank: int, store: str) -> None:
        torch.set_num_threads(max(len(_machine.usable_cpus()) // ranks, 1))
        try:
            join(rank, ranks, store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
        except (UsageError, WrongResult, OSError, MemoryError) as error:
            refusals.put(error)
            raise SystemExit(1) from None
        except RuntimeError as error:
            if _machine.is_out_of_memory(error):
                refusals.put(MemoryError(str(error)))
            raise

    with tempfile.TemporaryDirectory(prefix="moekit-ranks-") as folder:
        try:
            # Forked before torch has started a thread or CUDA, so torch is imported only once.
            with _machine.unbound():
                start_processes(local_rank, (f"{folder}/store",), ranks, start_method="fork")
        except (ProcessExitedException, ProcessRaisedException):
            if refusals.empty():
                raise
            raise refusals.get() from None


def _device(device_type: str, backend: str, local_rank: int, local_ranks: int) -> Device:
    device = Device(device_type)
    if device.is_cpu:
        return device
    cards = torch.cuda.device_count()
    if backend == "nccl" and local_ranks > cards:
        raise UsageError(
            f"NCCL needs a GPU for each of {local_ranks} ranks, and there are {cards};"
            " with --backend=gloo ranks may share one"
        )
    torch.cuda.set_device(local_rank % cards)
    return Device(torch.device("cuda", local_rank % cards))
