"""What the ranks run, on the CPU or a GPU, and how the results are judged."""

import contextlib
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from moekit.golden import collectives as golden
from moekit.golden.arrays import to_float64
from moekit.golden.compare import EXACT, assert_close
from moekit.golden.loader import load, to_torch
from moekit.kernels import compressed_all_reduce, quant_all_reduce
from moekit.kernels.collectives import _link, planning
from tests.collectives.ranks import same_bits


@contextlib.contextmanager
def settings(*, chunked=False, collectives=False):
    """`chunked` cuts even small tensors up. `collectives` makes the calls that NCCL would get."""
    with contextlib.ExitStack() as stack:
        if chunked:
            small = {kind: sizes._replace(message=384) for kind, sizes in planning._SIZES.items()}
            stack.enter_context(mock.patch.dict(planning._SIZES, small))
            # Between the sizes of the messages, so that both threads send some.
            stack.enter_context(mock.patch.object(_link, "_HAND_OFF_BYTES", 500))
        if collectives:
            stack.enter_context(mock.patch.object(_link.Link, "is_direct", lambda *_: False))
        yield


def drawn(rank, shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(100 + rank)).to(dtype)


def exact_sum(size, shape, dtype=torch.float32):
    return sum(drawn(rank, shape, dtype).double() for rank in range(size))


def relative_error(actual, reference):
    return np.linalg.norm(to_float64(actual) - to_float64(reference)) / np.linalg.norm(reference)


def reduce_raw(group, raw, op, out_dtype, device, variants):
    x, scales = (
        bits.view(dtype).to(device) for bits, dtype in raw[dist.get_rank(group)]
    )  # Pickle cannot carry fp8.
    results = []
    for algorithm, options in variants:
        with settings(**options):
            y = quant_all_reduce(x, scales, op, out_dtype, group, algorithm=algorithm)
        results.append(y.cpu())
    return results


def check_reduction(ranks, xs, scales, op, expected, device, variants):
    raw = [
        [(tensor.view(torch.uint8), tensor.dtype) for tensor in map(to_torch, pair)]
        for pair in zip(xs, scales, strict=True)
    ]
    expected = to_torch(expected)
    for results in ranks.run(reduce_raw, raw, op, expected.dtype, device, variants, size=len(xs)):
        for variant, result in zip(variants, results, strict=True):
            assert_close(result, expected, EXACT, name=str(variant))


def check_golden(ranks, name, device, variants):
    case = load("quant_all_reduce", name)
    members = range(case.params["ranksize"])
    xs, scales = ([case[f"input_{kind}_{rank}"] for rank in members] for kind in ("x", "scale"))
    op = case.params["reduce_op"]
    check_reduction(ranks, xs, scales, op, case["output_cpu_0"], device, variants)


def compress(group, shape, dtype, format, device="cpu", tweaks=None, **options):
    x = drawn(dist.get_rank(group), shape, dtype).to(device)
    before = x.clone()
    with settings(**(tweaks or {})):
        y = compressed_all_reduce(x, format, group, **options)
    assert same_bits(x, before) and y.device == x.device
    return y.cpu()


def check_sum(ranks, size, shape, dtype, format, **options):
    """Returns the relative error."""
    results = ranks.run(compress, shape, dtype, format, size=size, **options)
    assert same_bits(*results)
    expected = exact_sum(size, shape, dtype) / (size if options.get("op") == "mean" else 1)
    roundings = 1 if options.get("algorithm") == "gather" else 2
    tolerance = golden.sum_tolerance(format, dtype, roundings=roundings)
    assert_close(results[0], expected, tolerance, dtype=dtype)
    return relative_error(results[0], expected.numpy())
