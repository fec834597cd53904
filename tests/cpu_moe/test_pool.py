"""Threads, futures, fork and hostile surroundings."""

import concurrent.futures
import gc
import os
import threading
import time

import pytest
import torch

from moekit.kernels import CpuPool
from moekit.kernels.cpu_moe import available_isas
from tests import support
from tests.cpu_moe.child import PLACEMENT_CALLS, TIMEOUT_SECONDS, refuse_system_calls, run_in_child
from tests.cpu_moe.layers import assert_right, assert_same_bits, random_inputs, random_layer


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def test_futures_hold_their_own_results():
    layer = random_layer()
    calls = [random_inputs(layer, 1 + 7 * seed, seed=seed) for seed in range(12)]
    futures = [layer.submit(*inputs) for inputs in calls]
    assert not concurrent.futures.wait(futures, TIMEOUT_SECONDS).not_done
    for future, inputs in zip(futures, calls, strict=True):
        assert_same_bits(future.result(), layer(*inputs))


def test_a_callback_may_call_the_layer():
    def check():
        layer = random_layer()
        inputs, second = random_inputs(layer, 500), concurrent.futures.Future()
        layer.submit(*inputs).add_done_callback(lambda _: second.set_result(layer(*inputs)))
        assert_same_bits(second.result(TIMEOUT_SECONDS), layer(*inputs))

    run_in_child(check)


def test_arguments_layer_and_pool_may_be_freed_after_submit():
    layer = random_layer(pool=CpuPool(2))
    expected = layer(*random_inputs(layer, 600))
    futures = [layer.submit(*random_inputs(layer, 600)) for _ in range(6)]
    del layer
    litter = [torch.full((600, n), float("nan")) for n in (2, 4, 128) * 6]
    gc.collect()
    for future in futures:
        assert_same_bits(future.result(TIMEOUT_SECONDS), expected)
    del litter


def test_submit_works_under_inference_mode():
    layer = random_layer()
    with torch.inference_mode():
        inputs = random_inputs(layer)
        y = layer.submit(*inputs, out=torch.empty(9, 128)).result(TIMEOUT_SECONDS)
        assert_same_bits(y, layer(*inputs))


def test_many_python_threads_share_layers_and_pools(format):
    shared = CpuPool(3)
    pools = [shared, shared, CpuPool(2)]
    layers = [random_layer(format, 4, 64 * n, pool=pool) for n, pool in enumerate(pools, 1)]
    calls = [(layer, random_inputs(layer, t, seed=t)) for t in (1, 3, 40) for layer in layers]
    expected = [layer(*inputs) for layer, inputs in calls]

    def caller(first):
        for step in range(first, first + 27):
            layer, inputs = calls[step % len(calls)]
            y = layer(*inputs) if step % 2 else layer.submit(*inputs).result(TIMEOUT_SECONDS)
            assert_same_bits(y, expected[step % len(calls)])

    with concurrent.futures.ThreadPoolExecutor(5) as executor:
        list(executor.map(caller, range(5), timeout=TIMEOUT_SECONDS))


def test_python_runs_while_the_layer_computes():
    # A call that held the GIL would never let this thread see a half-written output.
    layer = random_layer(max_len=8, pool=CpuPool(1))
    inputs = random_inputs(layer, 8000)
    for _ in range(20):
        out = torch.zeros(8000, 128)
        column = out.numpy()[:, 0]
        call = threading.Thread(target=layer, args=inputs, kwargs={"out": out})
        call.start()
        half_written = False
        while call.is_alive():
            half_written |= column[0] != 0 and column[-1] == 0
            time.sleep(1e-4)
        if half_written:
            return
    pytest.fail("Python never ran during a call")


@pytest.mark.parametrize("threads", [None, 3])
def test_fork_while_the_pool_is_busy(threads):
    layer = random_layer(pool=threads and CpuPool(threads))
    inputs = random_inputs(layer, 1000)
    expected = layer(*inputs)

    def check():
        assert_same_bits(layer(*inputs), expected)
        assert_same_bits(layer.submit(*inputs).result(TIMEOUT_SECONDS), expected)
        assert_same_bits(random_layer()(*inputs), expected)

    futures = [layer.submit(*inputs) for _ in range(20)]
    run_in_child(check)
    for future in futures:
        assert_same_bits(future.result(TIMEOUT_SECONDS), expected)


def test_workers_persist_sleep_when_idle_and_end_with_the_pool():
    def check():
        random_layer(pool=CpuPool(1))  # Anything that starts once per process starts here.
        before = thread_ids()
        layer = random_layer(pool=CpuPool(2))
        inputs = random_inputs(layer, 200)
        layer(*inputs)
        during = thread_ids()
        layer(*inputs)
        assert thread_ids() == during != before

        time.sleep(0.02)
        start = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - start < 0.03

        del layer
        gc.collect()
        deadline = time.monotonic() + 10
        while thread_ids() - before and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not thread_ids() - before

    run_in_child(check)


def test_the_callers_affinity_and_torchs_threads_are_left_alone():
    before = os.sched_getaffinity(0), torch.get_num_threads()
    layer = random_layer(pool=CpuPool(2, pin=True))
    layer(*random_inputs(layer))
    assert (os.sched_getaffinity(0), torch.get_num_threads()) == before


def test_far_more_threads_than_cpus():
    def check():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        assert CpuPool().threads == 1
        pool = CpuPool(32, pin=True)
        assert pool.threads == 32
        layer = random_layer(pool=pool)
        for tokens in [1] * 20 + [100]:
            inputs = random_inputs(layer, tokens)
            assert_right(layer(*inputs), layer, *inputs)

    run_in_child(check)


@pytest.mark.skipif(PLACEMENT_CALLS is None, reason="system call numbers unknown for this CPU")
def test_affinity_and_mbind_refused():
    def check():
        refuse_system_calls(PLACEMENT_CALLS)
        with pytest.raises(PermissionError):
            os.sched_setaffinity(0, os.sched_getaffinity(0))
        layer = random_layer(pool=CpuPool(numa_nodes=[0], threads_per_node=2, pin=True))
        inputs = random_inputs(layer)
        assert_right(layer(*inputs), layer, *inputs)

    run_in_child(check)


def output_of(code, **options):
    result = support.run_python("-c", code, timeout=TIMEOUT_SECONDS, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.skipif("amx" not in available_isas(), reason="this CPU has no AMX")
def test_amx_permission_refused():
    arch_prctl, request_permission = 158, 0x1023
    output = output_of(
        "from moekit.kernels.cpu_moe import available_isas; print(*available_isas())",
        preexec_fn=lambda: refuse_system_calls([arch_prctl], request_permission),
    )
    assert output.split() == [isa for isa in available_isas() if isa != "amx"]


def test_the_interpreter_exits_cleanly_with_work_in_flight():
    code = """
import torch
from moekit.kernels import CpuExperts
layer = CpuExperts.from_weights(*torch.ones(3, 2, 256, 256))
inputs = torch.ones(500, 256), torch.ones(500, 2, dtype=torch.int64), torch.ones(500, 2)
print(len([layer.submit(*inputs) for _ in range(10)]))
"""
    assert output_of(code) == "10\n"
