"""Ranks that are forked from one process which has imported torch, and reused across tests."""

import datetime
import functools
import multiprocessing
import os
import pickle
import tempfile
import traceback
import warnings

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

    def __init__(self, size, backend="gloo", timeout=_PATIENCE_SECONDS):
        self.size = size
        self._folder = tempfile.TemporaryDirectory(prefix="moekit-ranks-")
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            arguments = (theirs, rank, size, backend, timeout, f"{self._folder.name}/store")
            self._processes.append(_CONTEXT.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def outcomes(self, function, *arguments, size=None, **options):
        """Returns each rank's result, its exception, or Died."""
        pipes = self._pipes[: size or self.size]
        # Plain pickle: multiprocessing's would pass tensors through shared memory.
        request = pickle.dumps((len(pipes), function, arguments, options))
        for pipe in self._pipes:
            pipe.send_bytes(request)
        return [_answer(pipe) for pipe in pipes]

    def run(self, function, *arguments, **options):
        results = self.outcomes(function, *arguments, **options)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        assert Died not in [result for result in results if isinstance(result, type)]
        return results

    def __enter__(self):
        return self

    def __exit__(self, *_):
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
    assert pipe.poll(_PATIENCE_SECONDS), "a rank hangs"
    try:
        return pickle.loads(pipe.recv_bytes())
    except (EOFError, ConnectionError):
        return Died


@functools.cache
def _first(size):
    return None if size == dist.get_world_size() else dist.new_group(list(range(size)))


def _serve(pipe, rank, size, backend, timeout, store):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    warnings.simplefilter("error", FutureWarning)
    # A file in place of a port, so that any number of test runs can share a machine.
    dist.init_process_group(
        backend,
        store=dist.FileStore(store, size),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=timeout),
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
