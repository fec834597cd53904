"""The CUDA path on one card: NCCL with one rank, and two gloo ranks that share it."""

import itertools

import pytest
import torch
import torch.distributed as dist

from moekit.bench.collectives.training import fit
from moekit.golden import collectives as golden
from moekit.golden.compare import Tolerance
from moekit.golden.cpu_moe import layer_tolerance
from moekit.kernels import compressed_all_reduce
from moekit.kernels.collectives import codec
from moekit.kernels.collectives.wire_formats import FORMATS, new_packets
from tests.collectives import rank_work
from tests.collectives.codec_cases import CodecCases
from tests.collectives.layer_work import Setup, check_training
from tests.collectives.ranks import Ranks, same_bits

pytestmark = pytest.mark.gpu
ALGORITHMS = ["gather", "slices"]
VARIANTS = list(itertools.product(ALGORITHMS, [{}, {"chunked": True}]))


class TestGpuCodec(CodecCases):
    @pytest.fixture
    def device(self):
        return "cuda"


def test_offsets_past_two_to_the_31():
    rows, width, format = 9, 1 << 28, FORMATS["int8"]
    x = torch.zeros(rows * width, dtype=torch.bfloat16, device="cuda")
    x[-256:] = torch.arange(256, device="cuda") % 128
    packets = new_packets(rows, width, x.device)
    codec.quantize(format, x, packets, width)
    codec.dequantize(format, packets, x, width, factor=-1.0)
    assert (-x[-256:]).tolist() == [*range(128)] * 2
    codec.reduce(format, packets, x[:width], width)
    assert x[width - 256 : width].tolist() == [*range(128)] * 2


@pytest.fixture(scope="module", params=[("nccl", 1), ("gloo", 2)], ids=str)
def card(request):
    backend, size = request.param
    with Ranks(size, backend) as ranks:
        yield ranks


@pytest.mark.parametrize("name", [case.name for case in golden.CASES if case.name.endswith("_2")])
def test_quant_all_reduce_matches_the_goldens(card, name):
    if card.size == 2:
        rank_work.check_golden(card, name, "cuda", VARIANTS)
        return
    case = rank_work.load("quant_all_reduce", name)
    inputs = [case["input_x_0"]], [case["input_scale_0"]]
    expected = golden.quant_all_reduce(*inputs)
    rank_work.check_reduction(card, *inputs, "sum", expected, "cuda", VARIANTS)


@pytest.mark.parametrize(("algorithm", "tweaks"), VARIANTS)
@pytest.mark.parametrize("format", ["int8", "mxfp8"])
def test_compressed_all_reduce(card, format, algorithm, tweaks):
    arguments = (9, 1001), torch.bfloat16, format
    options = {"algorithm": algorithm, "tweaks": tweaks, "timeout": 120}
    rank_work.check_sum(card, card.size, *arguments, device="cuda", **options)
    if card.backend == "gloo":
        on_cpu, on_gpu = (
            card.run(rank_work.compress, *arguments, device, **options)
            for device in ("cpu", "cuda")
        )
        assert same_bits(*on_cpu, *on_gpu)


def _replay(group):
    x = rank_work.drawn(0, 4096).cuda()

    def reduce():
        return compressed_all_reduce(x, group=group, algorithm="slices", check=False)

    reduce()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = reduce()
    x.copy_(rank_work.drawn(1, 4096))
    graph.replay()
    assert same_bits(y, reduce())


def _disagree(group):
    return compressed_all_reduce(torch.ones(5 + dist.get_rank(), device="cuda"), group=group)


def test_graph_replay_and_refusals(card):
    if card.backend == "nccl":
        card.run(_replay)
        with pytest.raises(ValueError, match="this group serves cuda"):
            card.run(rank_work.compress, (4,), torch.float32, "int8")
    else:
        assert all("the ranks disagree" in str(error) for error in card.outcomes(_disagree))


def test_training_with_the_hook(card):
    runs, exact = (card.run(fit, hook, "cuda", 40) for hook in ({}, None))
    assert len({run.checksum for run in runs}) == 1
    assert runs[0].losses == pytest.approx(exact[0].losses, rel=0.02)


@pytest.mark.parametrize("format", [None, "int8"])
@pytest.mark.parametrize(("tokens", "used"), [((40, 23), None), ((11, 0), 3)])
def test_expert_parallel_layer(card, tokens, used, format):
    setup = Setup((3, 2)[: card.size], tokens[: card.size], used, torch.bfloat16, "cuda")
    row = layer_tolerance("bf16", setup.dtype, against="original").row
    row += 2 * 5**0.5 * golden.expected_error(format) if format else 0
    check_training(card, setup, Tolerance(row, 6 * row), format=format)
