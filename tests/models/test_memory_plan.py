"""Filling a GPU with experts, and refusing what cannot fit. The GPU's free memory is faked."""

import gc
import json
import weakref

import pytest
import torch

from moekit import _machine
from moekit.kernels import load_model
from moekit.kernels.checkpoints import _files
from moekit.kernels.models import _memory_plan, estimates, pack_model, read_outline
from moekit.kernels.models._memory_plan import Request, Sizes
from tests import support
from tests.models import tiny

GPU = torch.device("cuda")
MB = 10**6
# Three layers of four experts. Streaming them takes two buffers of one layer each.
SIZES = Sizes(
    Request(None, None, torch.bfloat16, GPU, context=64),
    50 * MB,
    20 * MB,
    [4] * 3,
    [10 * MB] * 3,
    [MB] * 3,
)
FIXED, STREAMING = 70 * MB + _memory_plan._MARGIN_BYTES, 8 * MB


@pytest.fixture
def free(monkeypatch):
    def set_free(nbytes):
        for module in (_machine, _memory_plan):
            monkeypatch.setattr(module, "available_on_gpu", lambda _: nbytes)

    return set_free


@pytest.mark.parametrize(
    ("room", "placement"),
    [
        (120 * MB, [[0, 1, 2, 3]] * 3),  # Nothing is left to stream.
        (120 * MB - 1, [[0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 2]]),
        (STREAMING + 50 * MB, [[0, 1, 2, 3], [0], []]),
        (STREAMING + 50 * MB - 1, [[0, 1, 2, 3], [], []]),
        (-MB, [[], [], []]),
    ],
)
def test_without_counts_whole_layers_fill_the_gpu(free, room, placement):
    free(FIXED + room)
    assert _memory_plan.fill(SIZES, torch.zeros(3, 4)) == placement


def test_the_busiest_of_all_layers_go_first(free):
    free(FIXED + STREAMING + 40 * MB)
    counts = torch.tensor([[5, 5, 5, 5], [0, 11, 0, 9], [1, 1, 12, 6]])
    assert _memory_plan.fill(SIZES, counts) == [[], [1, 3], [2, 3]]


def test_a_request_that_cannot_fit_is_refused_with_the_sizes(free):
    free(137 * MB)
    _memory_plan.require_room(SIZES, [[0, 1], [0, 1], [0, 1]], mapped=False)
    with pytest.raises(MemoryError) as error:
        _memory_plan.require_room(SIZES, [[0, 1, 2]] * 3, mapped=False)
    for part in ("90.0 MB for experts", "20.0 MB for a context of 64", "162.0 MB", "137.0 MB"):
        assert part in str(error.value)


def test_auto_plans_a_checkpoint_and_a_longer_context_displaces_experts(free, capsys):
    outline = read_outline(tiny.published("qwen3_moe"))

    def request(context):
        return Request("int4", None, torch.bfloat16, GPU, "auto", context=context)

    sizes = Sizes.of(outline, request(256))
    everything = [list(range(count)) for count in sizes.experts]
    free(sum(sizes.gpu_parts(everything).values()) + _memory_plan._MARGIN_BYTES)
    assert _memory_plan.plan(outline, request(256)) == everything
    assert f"{sum(sizes.experts)} of {sum(sizes.experts)} experts" in capsys.readouterr().err
    assert not any(_memory_plan.plan(outline, request(4096)))
    assert estimates(outline, 256, GPU)[0].gpu_share == 1
    with pytest.raises(MemoryError, match="for a context of 100000000 tokens"):
        _memory_plan.plan(outline, request(10**8))


@pytest.mark.parametrize("dense_format", [None, "int8"])
@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "gpt_oss"])
def test_the_configuration_gives_the_loaded_models_size(family, dense_format):
    folder = tiny.published(family)
    request = Request("int4", dense_format, torch.float32, torch.device("cpu"))
    sizes = Sizes.of(read_outline(folder), request)
    model = load_model(folder, "int4", dense_format=dense_format)
    expected = sum(sizes.host_parts([[]] * len(sizes.experts)).values())
    assert expected == model.get_memory_footprint(return_buffers=False)


def test_a_token_reads_its_own_experts_the_dense_layers_and_the_cache():
    found = estimates(read_outline(tiny.published("mixtral")), 100, torch.device("cpu"))
    bf16 = next(each for each in found if each.format == "bf16")
    # Attention and two experts in bf16, whose rows are padded to 128; the router and two norms.
    layer = 2 * 128 * (128 + 64 + 64 + 128) + 2 * 2 * 128 * (2 * 96 + 128) + 4 * 128 * (8 + 2)
    assert bf16.token_bytes == 2 * layer + 4 * 128 + 2 * 96 * 128
    assert bf16.cache_bytes == 100 * 2 * 2 * 64 * 4


def test_a_packed_folder_has_its_own_formats_and_its_experts_need_not_fit(monkeypatch, tmp_path):
    pack_model(tiny.published("qwen3_moe"), tmp_path, "int4", dense_format="int8")
    outline, cpu = read_outline(tmp_path), torch.device("cpu")
    assert [(e.format, e.dense_format) for e in estimates(outline, 1, cpu)] == [("int4", "int8")]
    request = Request(None, None, torch.float32, cpu)
    monkeypatch.setattr(_machine, "available_memory", lambda: Sizes.of(outline, request).dense)
    assert _memory_plan.plan(outline, request) == [[], []]


def test_a_deleted_model_makes_room_for_the_next(monkeypatch):
    model = load_model(tiny.published("mixtral"))
    layer = weakref.ref(tiny.experts_of(model)[0].cpu_layer)
    monkeypatch.setattr(_machine, "available_memory", lambda: 0 if layer() else 10**9)
    gc.disable()
    try:
        del model
        load_model(tiny.published("mixtral"))
    finally:
        gc.enable()
    assert layer() is None


@pytest.fixture
def huge(tmp_path):
    """Only the configuration of a model with two trillion weights in its experts."""
    config = json.loads((tiny.published("mixtral") / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(
            config | {"intermediate_size": 2**16, "hidden_size": 2**16, "num_local_experts": 128}
        )
    )
    return tmp_path


def test_a_model_that_cannot_fit_is_refused_before_it_is_downloaded(huge, monkeypatch):
    asked = []
    monkeypatch.setattr(_files, "_download", lambda *given: asked.append([*given[2]]) or huge)
    with pytest.raises(MemoryError, match=r"\(3298.\d GB for experts, .* `moekit info MODEL`"):
        load_model("someone/huge")
    assert asked == [list(_files.SMALL_FILES)]


def test_info_says_what_fits(huge):
    def rows(folder):
        done = support.run_python("-m", "moekit.tools.info", str(folder), "--context=100")
        assert done.returncode == 0, done.stderr
        return [
            line.split()
            for line in done.stdout.split("On the ")[1].splitlines()
            if line[:3] == "  i"
        ]

    table = rows(huge)
    assert [row[:2] for row in table[:3]] == [["int4", "int4"], ["int4", "int8"], ["int4", "exact"]]
    assert {row[4] for row in table} == {"no"}
    assert 1.9 < float(table[3][2]) / float(table[0][2]) < 2


@pytest.mark.parametrize(
    ("options", "message"),
    [({"gpu_experts": "auto"}, 'needs device="cuda"'), ({"context": 0}, "context must be")],
)
def test_bad_requests(options, message):
    with pytest.raises(ValueError, match=message):
        load_model(tiny.published("qwen3_moe"), **options)
