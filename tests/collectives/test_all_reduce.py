"""Both all-reduces on real gloo ranks."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from moekit.golden import collectives as golden
from moekit.golden.compare import EXACT, assert_close
from moekit.kernels import compressed_all_reduce, quant_all_reduce
from moekit.kernels.collectives import _link, codec, planning
from moekit.kernels.collectives.wire_formats import FORMATS
from tests.collectives import rank_work
from tests.collectives.rank_work import check_sum, drawn, exact_sum
from tests.collectives.ranks import same_bits

ALGORITHMS = ["gather", "slices"]
VARIANTS = [
    ("auto", {}),
    *itertools.product(ALGORITHMS, [{}, {"chunked": True}, {"collectives": True}]),
]


@pytest.mark.parametrize("name", [case.name for case in golden.CASES])
def test_quant_all_reduce_matches_the_goldens_bit_for_bit(ranks, name):
    rank_work.check_golden(ranks, name, "cpu", VARIANTS)


@pytest.mark.parametrize("shape", [(0, 128), (256,), (2, 3, 384)])
@pytest.mark.parametrize("size", [1, 3])
def test_quant_all_reduce_takes_any_leading_axes(ranks, size, shape):
    quantised = [golden.quantize(drawn(rank, shape), "mxfp8") for rank in range(size)]
    xs, scales = zip(*quantised, strict=True)
    expected = golden.quant_all_reduce(xs, scales, "sum", "float32")
    as_bytes = [exponents.view(np.uint8) for exponents in scales]
    rank_work.check_reduction(ranks, xs, as_bytes, "sum", expected, "cpu", VARIANTS)


def _reduce_strided(group):
    x = (drawn(dist.get_rank(), (128, 5)) * 30).to(torch.int8).T
    scales = drawn(dist.get_rank(), (3, 5)).T[:, :1]
    return x, scales, quant_all_reduce(x, scales, group=group)


def test_quant_all_reduce_takes_strided_tensors(ranks):
    xs, scales, results = zip(*ranks.run(_reduce_strided, size=2), strict=True)
    assert_close(results[1], golden.quant_all_reduce(xs, scales), EXACT)


@pytest.mark.parametrize(
    ("count", "size", "result_bytes", "algorithm"),
    [
        (1 << 24, 2, 2, "gather"),
        (1 << 24, 4, 2, "slices"),
        (1 << 24, 4, 4, "gather"),
        (1 << 24, 8, 4, "slices"),
        (4096, 8, 2, "gather"),
        (4096, 256, 2, "slices"),
    ],
)
def test_the_algorithm_follows_size_and_rank_count(count, size, result_bytes, algorithm):
    assert planning.plan(count, size, "cpu", "auto", result_bytes).algorithm == algorithm


def test_int8_error_at_eight_ranks_is_under_1_2_percent(ranks):
    assert 0.005 < check_sum(ranks, 8, (512, 1024), torch.bfloat16, "int8") < 0.012


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("format", FORMATS)
def test_each_format_has_the_error_that_its_rounding_explains(ranks, format, algorithm):
    error = check_sum(ranks, 4, (33, 1000), torch.float32, format, algorithm=algorithm)
    # With slices, a quarter of the inputs stay unquantised.
    roundings = 1 if algorithm == "gather" else 1.75
    assert error == pytest.approx(golden.expected_error(format, roundings=roundings), rel=0.15)


@pytest.mark.parametrize("tweaks", [{"chunked": True}, {"chunked": True, "collectives": True}])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("size", "count"), [(1, 500), (2, 127), (3, 1153), (3, 5000), (8, 129)])
def test_any_length_and_rank_count(ranks, size, count, algorithm, tweaks):
    options = {"algorithm": algorithm, "tweaks": tweaks, "op": "mean"}
    check_sum(ranks, size, (count,), torch.float16, "int8", **options)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (2, 3, 70)])
def test_any_shape_in_float64(ranks, shape):
    check = ranks.run(rank_work.compress, shape, torch.float64, "int8", size=2)
    tolerance = golden.sum_tolerance("int8")
    assert_close(check[0], exact_sum(2, shape), tolerance)


def test_gathering_equals_the_reference_on_quantised_inputs(ranks):
    options = {"algorithm": "gather", "size": 3}
    results = ranks.run(rank_work.compress, (4, 256), torch.bfloat16, "fp8", **options)
    quantised = [golden.quantize(drawn(rank, (4, 256), torch.bfloat16), "fp8") for rank in range(3)]
    assert_close(results[0], golden.quant_all_reduce(*zip(*quantised, strict=True)), EXACT)


def _compress_with_outlier(group, value, format, algorithm):
    x = drawn(dist.get_rank(), (8, 128), torch.bfloat16)
    if dist.get_rank() == 1:
        x[5, 3] = value
    return compressed_all_reduce(x, format, group, algorithm=algorithm)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("format", ["int8", "fp8", "mxfp8"])
@pytest.mark.parametrize("value", [1e30, torch.inf, torch.nan])
def test_an_outlier_harms_only_its_group(ranks, value, format, algorithm):
    results = ranks.run(_compress_with_outlier, value, format, algorithm, size=3)
    assert same_bits(*results)
    options = {"algorithm": algorithm, "size": 3}
    clean = ranks.run(rank_work.compress, (8, 128), torch.bfloat16, format, **options)[0]
    group = (5, slice(FORMATS[format].group))
    if value == 1e30:
        assert results[0].isfinite().all()
        assert results[0][5, 3].item() == pytest.approx(1e30, rel=0.07)
    else:
        assert results[0][group].isnan().all()
    results[0][group] = clean[group]
    assert same_bits(results[0], clean)


def _compress_into(group, algorithm):
    def reduce(x, out=None):
        return compressed_all_reduce(x, group=group, out=out, algorithm=algorithm)

    x = drawn(dist.get_rank(), (40, 200))
    with rank_work.settings(chunked=True):
        expected = reduce(x)
        assert same_bits(expected, reduce(x.T.contiguous().T))
        for target in (x.clone(), x.T.contiguous().T):
            assert reduce(target, target) is target and same_bits(expected, target)
        shifted = torch.cat([x, x])
        assert same_bits(expected, reduce(shifted[:40], shifted[20:60]))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_out_may_be_strided_or_overlap_x(ranks, algorithm):
    ranks.run(_compress_into, algorithm, size=2)


def _record_steps(group, algorithm):
    steps, sent = [], []
    exchange, run = _link.Link.exchange, codec._run

    def spy_exchange(link, sends, receives, **options):
        sent.append(sends[1 - link.rank].nbytes)
        wait = exchange(link, sends, receives, **options)
        steps.append(1)
        return lambda: (wait(), steps.append(-1))

    with (
        mock.patch.object(_link.Link, "exchange", spy_exchange),
        mock.patch.object(codec, "_run", lambda job: (steps.append(0), run(job))),
    ):
        compressed_all_reduce(drawn(0, 1 << 23, torch.bfloat16), group=group, algorithm=algorithm)
    in_flight = itertools.accumulate(steps)
    return sum(sent), [count for step, count in zip(steps, in_flight, strict=True) if step == 0]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_half_the_bytes_travel_while_the_arithmetic_runs(ranks, algorithm):
    sent, transfers_during_each_pass = ranks.run(_record_steps, algorithm, size=2)[0]
    assert 0.5 < sent / (2 << 23) < 0.52
    assert len(transfers_during_each_pass) >= 6 and all(transfers_during_each_pass[1:-1])


def _reduce_in_odd_ranks(_):
    odd = dist.new_group([1, 3, 5])
    x = torch.full((200,), float(dist.get_rank()))
    return compressed_all_reduce(x, group=odd, algorithm="slices")


def test_a_group_whose_ranks_are_not_the_first(ranks):
    outcomes = ranks.outcomes(_reduce_in_odd_ranks)
    for rank, outcome in enumerate(outcomes):
        if rank in (1, 3, 5):
            torch.testing.assert_close(outcome, torch.full((200,), 9.0))
        else:
            assert isinstance(outcome, ValueError) and "holds this rank" in str(outcome)


def _compile(group):
    def both(x, codes, scales):
        return compressed_all_reduce(x * 2, group=group) + quant_all_reduce(
            codes, scales, "max", torch.float32, group
        )

    x = drawn(dist.get_rank(), (3, 256))
    inputs = x, (x * 20).to(torch.int8), x[:, :2].abs()
    assert same_bits(
        torch.compile(both, fullgraph=True, backend="aot_eager")(*inputs), both(*inputs)
    )


def test_torch_compile_traces_both(ranks):
    ranks.run(_compile, size=2)


def test_a_process_group_is_required():
    with pytest.raises(RuntimeError, match="init_process_group"):
        compressed_all_reduce(torch.ones(3))
