"""Runs a function in a forked child, where it may change limits, hang or crash on its own."""

import contextlib
import ctypes
import errno
import multiprocessing
import platform
import re
import resource
import struct
import warnings
from pathlib import Path

import pytest
import torch

TIMEOUT_SECONDS = 240


def run_in_child(function):
    def target():
        # torch's OpenMP threads do not survive a fork.
        torch.set_num_threads(1)
        function()

    child = multiprocessing.get_context("fork").Process(target=target)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
        child.start()
    child.join(TIMEOUT_SECONDS)
    if child.exitcode is None:
        child.kill()
        pytest.fail("the child hung")
    assert child.exitcode == 0, "the child failed; see its stderr"


def memory_bytes(field):
    """Reads a field such as VmRSS of this process."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextlib.contextmanager
def spare_address_space(size):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (memory_bytes("VmSize") + size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


# sched_setaffinity, mbind and set_mempolicy.
PLACEMENT_CALLS = {"x86_64": (203, 237, 238), "aarch64": (122, 235, 237)}.get(platform.machine())


def refuse_system_calls(numbers, first_argument=None):
    """Makes these calls fail with EPERM in this process for good, as a container's filter does."""
    load, jump_if_equal, finish = 0x20, 0x15, 0x06
    allow, refuse = 0x7FFF0000, 0x50000 | errno.EPERM
    steps = []
    if first_argument is not None:
        steps += [(load, 0, 0, 16), (jump_if_equal, 1, 0, first_argument), (finish, 0, 0, allow)]
    steps.append((load, 0, 0, 0))
    for number in numbers:
        steps += [(jump_if_equal, 0, 1, number), (finish, 0, 0, refuse)]
    steps.append((finish, 0, 0, allow))

    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl, word = ctypes.CDLL(None, use_errno=True).prctl, ctypes.c_ulong
    set_no_new_privs, set_seccomp, filter_mode = 38, 22, 2
    if prctl(set_no_new_privs, word(1), word(0), word(0), word(0)) or prctl(
        set_seccomp, word(filter_mode), program
    ):
        raise OSError(ctypes.get_errno(), "cannot install a seccomp filter")
