"""Filling a GPU with experts, and refusing what cannot fit. The GPU's free memory is faked."""

import pytest
import torch

from moekit import _machine
from moekit.kernels import load_model
from moekit.kernels.models import _checkpoint, _load, _memory_plan, pack_model
from tests.models import tiny

GPU = torch.device("cuda")
MB = 10**6
# Three layers of four experts. Streaming them takes two buffers of one layer each.
SIZES = _memory_plan.Sizes(50 * MB, 64, 20 * MB, [4] * 3, [10 * MB] * 3, [MB] * 3)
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
    assert _memory_plan.fill(SIZES, torch.zeros(3, 4), GPU) == placement


def test_the_busiest_of_all_layers_go_first(free):
    free(FIXED + STREAMING + 40 * MB)
    counts = torch.tensor([[5, 5, 5, 5], [0, 11, 0, 9], [1, 1, 12, 6]])
    assert _memory_plan.fill(SIZES, counts, GPU) == [[], [1, 3], [2, 3]]


def test_a_request_that_cannot_fit_is_refused_with_the_sizes(free):
    free(137 * MB)
    _memory_plan.require_room(SIZES, [[0, 1], [0, 1], [0, 1]], GPU, mapped=False)
    with pytest.raises(MemoryError) as error:
        _memory_plan.require_room(SIZES, [[0, 1, 2]] * 3, GPU, mapped=False)
    for part in ("90.0 MB for experts", "20.0 MB for a context of 64", "162.0 MB", "137.0 MB"):
        assert part in str(error.value)


def test_auto_plans_a_checkpoint_and_a_longer_context_displaces_experts(free, capsys):
    checkpoint = _checkpoint.open_checkpoint(tiny.published("qwen3_moe"))

    def plan(context):
        return _memory_plan.plan(checkpoint, "int4", torch.bfloat16, GPU, "auto", None, context)

    sizes = _memory_plan._sizes(checkpoint, "int4", torch.bfloat16, 256)
    everything = [list(range(count)) for count in sizes.experts]
    free(sum(sizes.gpu_parts(everything).values()) + _memory_plan._MARGIN_BYTES)
    assert plan(256) == everything
    assert f"{sum(sizes.experts)} of {sum(sizes.experts)} experts" in capsys.readouterr().err
    assert not any(plan(4096))
    with pytest.raises(MemoryError, match="for a context of 100000000 tokens"):
        plan(10**8)


def test_the_sizes_are_those_of_the_loaded_model():
    folder = tiny.published("qwen3_moe")
    sizes = _memory_plan._sizes(_checkpoint.open_checkpoint(folder), "int4", torch.bfloat16, 0)
    model = load_model(folder, "int4", torch.bfloat16)
    layers = [module.cpu_layer for module in model.modules() if hasattr(module, "cpu_layer")]
    assert sizes.host_bytes([[]] * len(layers)) == sum(layer.nbytes for layer in layers)
    assert sizes.dense == sum(parameter.nbytes for parameter in model.parameters())


def test_experts_that_the_host_cannot_hold_are_refused_before_any_is_read(monkeypatch, tmp_path):
    pack_model(tiny.published("qwen3_moe"), tmp_path / "packed", "int4")
    monkeypatch.setattr(_machine, "available_memory", lambda: 1000)
    checkpoint, cpu = _checkpoint.open_checkpoint(tmp_path / "packed"), torch.device("cpu")
    assert _memory_plan.plan(checkpoint, None, torch.float32, cpu, 0, None, None) == [[], []]
    monkeypatch.delattr(_load, "_without_experts")
    with pytest.raises(MemoryError, match=r"keeping the CPU's experts needs .* `moekit pack`"):
        load_model(tiny.published("qwen3_moe"))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"gpu_experts": "auto"}, 'needs device="cuda"'), ({"context": 0}, "context must be")],
)
def test_bad_requests(options, message):
    with pytest.raises(ValueError, match=message):
        load_model(tiny.published("qwen3_moe"), **options)
