"""What only a GPU shows: the fused kernels in a whole model, real captures, and memory."""

import pytest
import torch

from moekit.kernels.models import graph
from moekit.kernels.models.graph import _capture, _memory
from tests.decoder import families
from tests.decoder.families import step
from tests.graph import harness
from tests.graph.test_generate import generate
from tests.models import tiny

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:decoding without")]


@pytest.mark.parametrize(
    ("name", "is_fused"),
    [*((name, True) for name in families.VARIANTS), ("qwen2_moe", False), ("deepseek_v3", False)],
)
def test_bf16_is_as_close_to_float32_as_transformers_own(name, is_fused):
    model, ids = harness.load(name, "cuda", is_fused, "bfloat16"), tiny.tokens(40)
    assert ("the fused step" in repr(model)) == is_fused
    wanted, output, ours = families.eager(name)(ids).logits, None, []
    for some in ids.cuda().split([9, 11, *[1] * 20], dim=1):
        output = step(model, some, output)
        ours.append(output.logits)
    stock = type(model).forward(model, ids.cuda()).logits
    # Rounding changes a few tokens' routing, in either model.
    errors = [
        (t.cpu() - wanted).norm(dim=-1) / wanted.norm(dim=-1) for t in (torch.cat(ours, 1), stock)
    ]
    for part in (slice(0, 9), slice(9, 20), slice(20, 40)):
        assert errors[0][:, part].median() < 1.3 * errors[1][:, part].median()


def test_memory_stays_flat():
    model, sizes = harness.load("qwen3_moe", "cuda", dtype="bfloat16"), []
    for _ in range(3):
        for length in (3, 700, 40, 509):
            generate(model, tiny.tokens(length, length % 2 + 1))
        sizes.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert sizes[2][0] <= sizes[1][0] and sizes[2][1] <= sizes[1][1]


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    "wait",
    [lambda: torch.ones(1, device="cuda").item(), lambda: torch.tensor([1.0], device="cuda")],
    ids=["read", "write"],
)
def test_a_capture_that_cuda_refuses_leaves_torch_working(wait):
    device, x = torch.device("cuda", 0), torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="captur"):
        _capture.capture(lambda guard: wait(), device)
    assert torch.rand(4, device=device).max() < 1
    replay, y = _capture.capture(lambda guard: x * 2, device)
    x += 1
    replay()
    _capture.join(device)
    assert y.tolist() == [4] * 4


def test_generating_stays_within_the_estimate():
    """The fixed part of the estimate is left out, since it would hide all else in a tiny model."""
    model = harness.load("qwen3_moe", "cuda", dtype="bfloat16")
    generate(model, tiny.tokens(4, 1))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    generate(model, tiny.tokens(4000, 1))
    estimate = graph.reserved_bytes(model.config, model.dtype, 4006) - _memory._FIXED_BYTES
    assert estimate / 4 < torch.cuda.max_memory_allocated() - before < estimate
