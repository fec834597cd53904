"""Every rank gets an error when the ranks disagree, or when one dies or stays away."""

import contextlib
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.parallel import DistributedDataParallel

from moekit.kernels import (
    CpuExperts,
    ExpertParallelMoE,
    compressed_all_reduce,
    compression_hook,
    quant_all_reduce,
)
from moekit.kernels.collectives import codec
from tests.collectives import rank_work
from tests.collectives.ranks import Died, Ranks

X = torch.ones(2, 256)
CODES, SCALES = X.to(torch.int8), torch.ones(2, 2)
EXPONENTS = torch.ones(2, 8, dtype=torch.uint8)
IDS, WEIGHTS = torch.tensor([[0, 1], [2, 0]]), torch.ones(2, 2)
GATE_UP, DOWN = torch.ones(1, 16, 256), torch.ones(1, 256, 8)


def compressed(group, x=X, **options):
    return compressed_all_reduce(x, group=group, **options)


def quantised(group, x=CODES, scales=SCALES, **options):
    return quant_all_reduce(x, scales, group=group, **options)


class Identity:
    num_experts = 1

    def __call__(self, x, ids, weights):
        return x


def layer(group, experts=Identity, total=3, x=X, ids=IDS, weights=WEIGHTS, grad=True, **options):
    moe = ExpertParallelMoE(experts(), total, group, **options)
    with torch.set_grad_enabled(grad):
        return moe(x, ids, weights)


def hook(group, **options):
    compression_hook(group=group, **options)


def weighted(group, gate_up=GATE_UP, packed=False, **options):
    if packed:
        experts = CpuExperts.from_weights(*gate_up.chunk(2, dim=1), DOWN, **options)
        return layer(group, lambda: experts)
    return layer(group, lambda: (gate_up, DOWN), **options)


def one_of_two_layers(group, index=0):
    return [ExpertParallelMoE(Identity(), 3, group) for _ in range(2)][index](X, IDS, WEIGHTS)


def backward_of_two_calls(group, index=0):
    moe = ExpertParallelMoE(Identity(), 3, group)
    [moe(X, IDS, WEIGHTS) for _ in range(2)][index].sum().backward()


def _one_differs(group, call, odd):
    return call(group, **(odd if dist.get_rank() == 1 else {}))


@pytest.mark.parametrize(
    ("call", "odd", "words"),
    [
        (compressed, {"x": torch.ones(3, 256)}, "rank 1 called compressed_all_reduce(float32[3, 2"),
        (compressed, {"x": torch.ones(()).expand(7 << 20)}, "float32[7340032]"),
        (compressed, {"x": X.view(4, 128)}, "float32[4, 128]"),
        (compressed, {"x": X[:0]}, "float32[0, 256]"),
        (compressed, {"x": X.half()}, "float16"),
        (compressed, {"format": "fp8"}, "fp8"),
        (compressed, {"op": "mean"}, "mean"),
        (compressed, {"algorithm": "slices"}, "slices"),
        (compressed, {"x": CODES}, "must be a float tensor"),
        (compressed, {"x": [1.0]}, "must be a dense tensor"),
        (compressed, {"x": X.to("meta")}, "is on meta"),
        (compressed, {"format": "int3"}, "format must be one of"),
        (compressed, {"out": X[:1]}, "out must be like x"),
        (compressed, {"timeout": -1}, "timeout must be"),
        (compressed, {"timeout": 1e300}, "timeout must be"),
        (compressed, {"check": False, "op": "mean"}, "mean"),
        (quantised, {"timeout": "5"}, "timeout must be"),
        (hook, {"timeout": 0}, "timeout must be"),
        (hook, {"format": "int3"}, "format must be one of"),
        (hook, {"format": "fp8"}, "fp8"),
        (hook, {"error_feedback": False}, "error_feedback=False"),
        (layer, {"timeout": -1}, "timeout must be"),
        (layer, {"total": "3"}, "num_experts must be an integer"),
        (weighted, {"activation": "gelu"}, "activations are ['silu', 'gelu', 'silu']"),
        (weighted, {"activation": "silu(limit=7)"}, "['silu', 'silu with the settings"),
        (weighted, {"activation": "swish"}, "activation must be one of"),
        (weighted, {"gate_up": torch.ones(1, 4, 256)}, "gate_up must have shape [1, 16, 256]"),
        (weighted, {"gate_up": GATE_UP.half()}, "must have one dtype"),
        (weighted, {"packed": True, "activation": "gelu"}, "activations are"),
        (one_of_two_layers, {"index": 1}, "the ranks disagree"),
        (backward_of_two_calls, {"index": 1}, "backward of call"),
        (quantised, {"x": CODES[:1], "scales": SCALES[:1]}, "int8[1, 256]"),
        (quantised, {"op": "max"}, "max"),
        (quantised, {"out_dtype": torch.float32}, "float32"),
        (quantised, {"out_dtype": torch.int8}, "out_dtype must be one of"),
        (quantised, {"x": X}, "compressed_all_reduce takes floats"),
        (quantised, {"scales": SCALES.half()}, "scales must be float32"),
        (quantised, {"scales": EXPONENTS}, "int8 values need float32 scales"),
        (quantised, {"scales": SCALES[:, :1]}, "scales must have shape [2, 2]"),
        (quantised, {"x": CODES[:, :100]}, "multiple of 128"),
        (layer, {"total": 4}, "4 experts"),
        (layer, {"experts": type(None)}, "the ranks hold [1, 0, 1]"),
        (layer, {"experts": str}, "local_experts must be"),
        (layer, {"format": "int8"}, "int8"),
        (layer, {"x": X[:, :128]}, "float32[T, 128]"),
        (layer, {"x": X.bfloat16()}, "bfloat16"),
        (layer, {"ids": IDS[:, :1], "weights": WEIGHTS[:, :1]}, "K=1"),
        (layer, {"ids": IDS + 2}, "expert_ids must be from -1 to 3, got 4"),
        (layer, {"weights": WEIGHTS[:1]}, "must be [..., H]"),
        (layer, {"grad": False}, "[1] disabled them"),
    ],
)
def test_one_odd_rank_is_an_error_on_all_and_the_group_survives(ranks, call, odd, words):
    for outcome in ranks.outcomes(_one_differs, call, odd, size=3):
        assert isinstance(outcome, ValueError | TypeError) and words in str(outcome)
    for result in ranks.run(compressed, size=3):
        torch.testing.assert_close(result, 3 * X)


def _different_ops(group):
    return (quantised if dist.get_rank() else compressed)(group)


def test_ranks_in_different_ops(ranks):
    for outcome in ranks.outcomes(_different_ops, size=2):
        assert "rank 0 called compressed_all_reduce" in str(outcome)
        assert "rank 1 called quant_all_reduce" in str(outcome)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "5"])
def test_a_bad_timeout_is_refused(ranks, timeout):
    with pytest.raises(ValueError, match="timeout must be"):
        ranks.run(compressed, timeout=timeout, size=1)


def train(group, timeout):
    model = DistributedDataParallel(torch.nn.Linear(256, 64), process_group=group)
    model.register_comm_hook(*compression_hook(group=group, timeout=timeout))
    model(X).sum().backward()


def in_chunks(group, timeout, collectives=False):
    with rank_work.settings(chunked=True, collectives=collectives):
        compressed(group, torch.ones(20_000), algorithm="slices", timeout=timeout)


def _timed_failure(call, *arguments, **options):
    start = time.monotonic()
    with pytest.raises(RuntimeError, match="lost contact"):
        call(*arguments, **options)
    return time.monotonic() - start


def _die_at_pass(group, call, passes, options):
    if dist.get_rank() != 1:
        return _timed_failure(call, group, timeout=3, **options)
    run, left = codec._run, iter(range(passes))

    def run_or_die(job):
        if next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        run(job)

    with mock.patch.object(codec, "_run", run_or_die):
        call(group, timeout=3, **options)


@pytest.mark.parametrize(
    ("call", "passes", "options"),
    [
        (in_chunks, 7, {}),
        (in_chunks, 7, {"collectives": True}),
        (layer, 1, {"format": "int8"}),
        (train, 0, {}),
    ],
)
def test_a_rank_that_dies_midway(call, passes, options):
    with Ranks(3) as ranks:
        first, dead, last = ranks.outcomes(_die_at_pass, call, passes, options)
    assert dead is Died
    # The group's own time-out is minutes.
    assert first < 60 and last < 60


def _stay_away(group, collectives):
    if dist.get_rank() != 2:
        with rank_work.settings(collectives=collectives):
            return _timed_failure(quantised, group, timeout=0.3)


@pytest.mark.parametrize("collectives", [False, True])
def test_a_rank_that_never_makes_the_call(collectives):
    with Ranks(3) as ranks:
        waits = ranks.run(_stay_away, collectives)[:2]
    assert 0.3 <= max(waits) < 60


class OutOfMemoryOnRankOne(Identity):
    def __call__(self, x, ids, weights):
        if dist.get_rank() == 1:
            raise MemoryError
        return x


def _carry_on_after_failing(group):
    with contextlib.suppress(MemoryError):
        layer(group, OutOfMemoryOnRankOne, timeout=2)
        return "the call that a rank abandoned gave a result"
    compressed(group, torch.ones(3), timeout=2)


def test_a_rank_that_abandons_a_call_and_makes_the_next():
    with Ranks(3) as ranks:
        outcomes = ranks.outcomes(_carry_on_after_failing)
    assert all("lost contact" in str(outcome) for outcome in outcomes), outcomes


def _reduce_a_wrapper(group):
    return compressed(group, AsyncCollectiveTensor(X))


def test_a_tensor_with_no_memory_of_its_own_is_refused(ranks):
    with pytest.raises(TypeError, match="got AsyncCollectiveTensor"):
        ranks.run(_reduce_a_wrapper, size=1)
