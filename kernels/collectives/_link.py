"""Asynchronous exchanges over a process group, with a time-out and errors that name the peer."""

import datetime
import functools
import os
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Far from the small tags that a program's own sends use. Each stands for two; see `exchange`.
CALL_TAG = 0x6D6F6500
HOOK_TAG = CALL_TAG + 2

# gloo copies a message into the socket on the thread that sends it. From this size on, another
# thread does that, and the caller goes on computing.
_HAND_OFF_BYTES = 1 << 17

_LONGEST_TIMEOUT = 1e9

# Renamed in torch 2.13.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

# Returns once the exchange is over or, with NCCL, once the current stream waits for it.
Wait = Callable[[], None]


@functools.cache
def _backends(config: str) -> dict[str, str]:
    """Reads "cpu:gloo,cuda:nccl"."""
    return dict(entry.split(":") for entry in config.split(","))


def background(job: str) -> ThreadPoolExecutor:
    """One thread for each kind of job, so that jobs keep their order."""
    return _executor(job, os.getpid())


@functools.cache
def _executor(job: str, process: int) -> ThreadPoolExecutor:
    """By process, since a forked child lacks its parent's threads."""
    return ThreadPoolExecutor(1, thread_name_prefix=f"moekit-{job}")


def group_name(group: dist.ProcessGroup | None) -> str:
    """A process group cannot be an argument of a traced op, so its name stands in for it."""
    return "" if group is None else group.group_name


def find_group(name: str) -> dist.ProcessGroup | None:
    # The lookup that torch's own traceable collectives use.
    resolve = dist.distributed_c10d._resolve_process_group
    return resolve(name) if name else None  # type: ignore[arg-type]


class Link:
    """CPU tensors go over gloo's sends, which need no staging copy.

    Everything else goes through the back end's all-to-all and all-gather.
    """

    def __init__(
        self, group: dist.ProcessGroup | None, timeout: float | None, tag: int = CALL_TAG
    ) -> None:
        if not dist.is_initialized():
            raise RuntimeError("call torch.distributed.init_process_group first")
        self.group: Any = dist.group.WORLD if group is None else group
        if not isinstance(self.group, dist.ProcessGroup):
            raise ValueError(f"group must be a process group that holds this rank, got {group!r}")
        self.rank: int = self.group.rank()
        self.size: int = self.group.size()
        self._backends = _backends(dist.get_backend_config(self.group))
        self._tag = tag
        # Weak, or a finished exchange's tensors would live as long as this link.
        self._handed_off: Callable[[], Future[Any] | None] = lambda: None
        self.identity = self.group.group_name, tag
        self._seconds = timeout
        self._timeout: datetime.timedelta | None = None
        # `check_timeout` refuses a bad one later, when this link can tell the other ranks.
        if isinstance(timeout, int | float) and 0 < timeout <= _LONGEST_TIMEOUT:
            # torch counts in milliseconds, and takes 0 for no limit.
            self._timeout = datetime.timedelta(seconds=max(timeout, 1e-3))

    def check_timeout(self) -> None:
        if self._seconds is not None and self._timeout is None:
            raise ValueError(
                f"timeout must be a positive number of seconds, at most {_LONGEST_TIMEOUT:.0e}, or"
                f" None; got {self._seconds!r}"
            )

    @property
    def serves_cpu(self) -> bool:
        return "cpu" in self._backends

    def check_tensor(self, name: str, tensor: object) -> None:
        if (
            not isinstance(tensor, Tensor)
            or tensor.layout != torch.strided
            # A wrapper such as DTensor has no memory of its own for the kernels to read.
            or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        ):
            raise TypeError(f"{name} must be a dense tensor, got {type(tensor).__name__}")
        if not (tensor.is_cpu or tensor.is_cuda) or tensor.device.type not in self._backends:
            served = " and ".join(kind for kind in ("cpu", "cuda") if kind in self._backends)
            raise ValueError(f"{name} is on {tensor.device}, but this group serves {served}")

    def control_device(self, beside: object) -> torch.device:
        """Where small messages for the host should be, given a tensor of the call."""
        if self.serves_cpu:
            return torch.device("cpu")
        if isinstance(beside, Tensor) and beside.is_cuda:
            return beside.device
        return torch.device("cuda", torch.cuda.current_device())

    def all_to_all(self, send: Tensor, receive: Tensor, *, own: bool = True) -> Wait:
        """Sends row r to rank r. Without `own`, this rank's row of `receive` is undefined."""
        if not self.is_direct(send):
            return self._collective_all_to_all(send, receive, [], [])
        return self.exchange(send.unbind(), receive.unbind(), own=own)

    def uneven_all_to_all(
        self, send: Tensor, receive: Tensor, send_rows: list[int], receive_rows: list[int]
    ) -> Wait:
        if not self.is_direct(send):
            return self._collective_all_to_all(send, receive, send_rows, receive_rows)
        return self.exchange(send.split(send_rows), receive.split(receive_rows), own=True)

    def all_gather(self, rows: Tensor) -> Wait:
        """Fills row r with rank r's."""
        if not self.is_direct(rows):
            work = _all_gather(rows.view(-1), rows[self.rank], self.group, async_op=True)
            return self._waiter(work, rows)
        receives = rows.unbind()
        return self.exchange([receives[self.rank]] * self.size, receives)

    def is_direct(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and tensor.is_cpu and self._backends.get("cpu") == "gloo"

    def exchange(
        self,
        sends: Sequence[Tensor],
        receives: Sequence[Tensor],
        *,
        own: bool = False,
        opening: bool = False,
    ) -> Wait:
        """The direct all-to-all. Except for this rank's own, a receive may be longer than its send.

        A call's `opening` messages have a tag of their own. If a rank abandons a call and makes
        the next, the others time out, and do not take its header for data.
        """
        post = functools.partial(self._post, sends, receives, self._tag + opening)
        is_large = sum(tensor.nbytes for tensor in sends) >= _HAND_OFF_BYTES * self.size
        # Messages are matched in order, so a small one must not overtake one that was handed off.
        earlier = self._handed_off()
        if is_large or (earlier is not None and not earlier.done()):
            posted = background("send").submit(post)
            self._handed_off = weakref.ref(posted)
        else:
            posted = Future()
            posted.set_result(post())
        if own:
            receives[self.rank].copy_(sends[self.rank])

        def wait() -> None:
            for peer, work in posted.result():
                try:
                    work.wait(self._timeout) if self._timeout else work.wait()
                except RuntimeError as error:
                    raise self._lost(f"rank {peer}", error) from error

        return wait

    def _post(
        self, sends: Sequence[Tensor], receives: Sequence[Tensor], tag: int
    ) -> list[tuple[int, Any]]:
        # Each rank starts with its neighbour, so that no one rank is everybody's first. Sends come
        # first: gloo's I/O thread spins if data arrives while this one is writing.
        steps = range(1, self.size)
        posts = [(self.group.send, sends, (self.rank + step) % self.size) for step in steps]
        posts += [(self.group.recv, receives, (self.rank - step) % self.size) for step in steps]
        pending = []
        for post, tensors, peer in posts:
            if tensors[peer].numel():
                try:
                    pending.append((peer, post([tensors[peer]], peer, tag)))
                except RuntimeError as error:
                    raise self._lost(f"rank {peer}", error) from error
        return pending

    def _collective_all_to_all(
        self, send: Tensor, receive: Tensor, send_rows: list[int], receive_rows: list[int]
    ) -> Wait:
        work = dist.all_to_all_single(
            receive, send, receive_rows, send_rows, self.group, async_op=True
        )
        return self._waiter(work, send)

    def _waiter(self, work: Any, tensor: Tensor) -> Wait:
        def wait() -> None:
            try:
                if self._timeout is None:
                    work.wait()
                elif self._backends[tensor.device.type] != "nccl":
                    work.wait(self._timeout)
                else:
                    # NCCL's own timed wait sleeps a millisecond at a time.
                    deadline = time.monotonic() + self._timeout.total_seconds()
                    while not work.is_completed():
                        if time.monotonic() > deadline:
                            raise RuntimeError(f"no answer in {self._timeout.total_seconds()} s")
                        time.sleep(0)
                    work.wait()
            except RuntimeError as error:
                raise self._lost("another rank", error) from error

        return wait

    def _lost(self, peer: str, cause: Exception) -> RuntimeError:
        return dist.DistBackendError(
            f"rank {self.rank} lost contact with {peer}, which died, failed or did not make this"
            f" call in time: {cause}"
        )
