"""Ranks that are forked from one process which has imported torch, and reused across tests."""

import datetime
import functools
import multiprocessing
import os
import pickle
import tempfile
import traceback
import warnings
from multiprocessing import connection

import torch
import torch.distributed as dist

# Not plain fork: pytest's process may have started threads or CUDA.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "torch._dynamo", "tests.collectives.layer_work"])
# Only a broken test waits this long.
_PATIENCE_SECONDS = 240


class Died:
    """What a rank whose process ended returns."""


class Ranks:
    """`run(function, *arguments, size=n)` calls `function(group, *arguments)` on n of the ranks."""

    def __init__(self, size, backend="gloo"):
        self.size, self.backend = size, backend
        self._start()

    def outcomes(self, function, *arguments, size=None, **options):
        """Returns each rank's result, its exception, or Died."""
        pending = dict(zip(self._pipes, range(size or self.size), strict=False))
        results = [None] * len(pending)
        # Plain pickle: multiprocessing's would pass tensors through shared memory.
        request = pickle.dumps((len(pending), function, arguments, options))
        for pipe in self._pipes:
            pipe.send_bytes(request)
        while pending:
            errors = [result for result in results if isinstance(result, Exception)]
            ready = connection.wait(pending, _PATIENCE_SECONDS / (8 if errors else 1))
            if not ready:
                self._stop()
                self._start()  # For the tests that follow.
                hang = AssertionError(f"ranks {list(pending.values())} hang")
                raise hang from (errors[0] if errors else None)
            for pipe in ready:
                results[pending.pop(pipe)] = _answer(pipe)
        return results

    def run(self, function, *arguments, **options):
        results = self.outcomes(function, *arguments, **options)
        for result in results:
            if isinstance(result, Exception):
                raise result
            assert result is not Died
        return results

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def _start(self):
        self._folder = tempfile.TemporaryDirectory(prefix="moekit-ranks-")
        self._pipes, self._processes = [], []
        for rank in range(self.size):
            ours, theirs = _CONTEXT.Pipe()
            arguments = (theirs, rank, self.size, self.backend, f"{self._folder.name}/store")
            self._processes.append(_CONTEXT.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def _stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def same_bits(first, *others):
    def raw(tensor):
        return tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)

    return all(
        other.shape == first.shape and torch.equal(raw(other), raw(first)) for other in others
    )


def _answer(pipe):
    try:
        return pickle.loads(pipe.recv_bytes())
    except (EOFError, ConnectionError):
        return Died


@functools.cache
def _first(size):
    return None if size == dist.get_world_size() else dist.new_group(list(range(size)))


def _serve(pipe, rank, size, backend, store):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    warnings.simplefilter("error", FutureWarning)
    # A file in place of a port, so that any number of test runs can share a machine.
    dist.init_process_group(
        backend,
        store=dist.FileStore(store, size),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=_PATIENCE_SECONDS),
    )
    while True:
        members, function, arguments, options = pickle.loads(pipe.recv_bytes())
        group = _first(members)
        if rank < members:
            try:
                result = function(group, *arguments, **options)
            except Exception as error:
                error.add_note(f"on rank {rank}:\n{traceback.format_exc()}")
                result = error
            pipe.send_bytes(pickle.dumps(result))
