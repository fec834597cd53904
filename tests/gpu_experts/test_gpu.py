"""Every back end, on a GPU."""

import pytest
import torch

from moekit.kernels import GpuExperts
from moekit.kernels.gpu_experts.cuda import _hopper, _library, _mma
from tests.gpu_experts import layers, suites

pytestmark = pytest.mark.gpu


@pytest.mark.skipif(
    "torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0)",
    reason="needs a Hopper GPU",
)
class TestHopper(suites.GpuSuite):
    backend = "hopper"

    @pytest.fixture(autouse=True)
    def _no_call_is_too_short(self, monkeypatch):
        monkeypatch.setattr(_hopper, "_has_enough_rows", lambda weights, slots: True)

    @suites.each_family
    def test_only_short_calls_go_to_the_cuda_back_end(self, stored, monkeypatch):
        monkeypatch.undo()
        problem, calls = self.problem(stored), []
        monkeypatch.setattr(_mma, "forward", lambda weights, x, *_: calls.append(len(x)))
        self.run(problem, *problem.inputs(1, 1))
        self.check(problem, *problem.inputs(700))
        assert calls == [1]


class TestCuda(suites.GpuSuite):
    backend = "cuda"

    @suites.each_family
    def test_few_slots_among_many_experts(self, stored):
        """Two tokens take the kernel for one, as do four with 4 bits."""
        problem = self.problem(stored, 128, 192, 64, biases=True)
        for tokens in 2, 3, 4, 5:
            self.check(problem, *problem.inputs(tokens, 8, holes=True))

    @suites.each_family
    def test_blocks_of_narrow_tiles_claim_many_pieces(self, stored):
        """The calls alternate, so a kernel that started too soon would read the other's values."""
        problem = self.problem(stored, 96, 576, 320, biases=True)
        calls = [problem.inputs(700, 8, holes=True, seed=seed) for seed in range(2)]
        expected = [self.check(problem, *inputs) for inputs in calls]
        for i in range(20):
            layers.assert_same_bits(self.run(problem, *calls[i % 2]), expected[i % 2])

    def test_fp8_with_16_bit_tokens(self, monkeypatch):
        """Only GPUs whose `mma.sync` multiplies e4m3 at full rate round tokens to it."""
        monkeypatch.setattr(_library, "has_fp8_mma", lambda device: False)
        self.rounds_tokens_to = lambda format: "x"
        self.check_each(self.problem("fp8", 4, 352, 160, activation="gpt_oss", biases=True))

    @pytest.mark.skipif(
        "torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9)",
        reason="needs e4m3 tensor cores",
    )
    def test_fp8_with_e4m3_tokens(self, monkeypatch):
        monkeypatch.setattr(_library, "has_fp8_mma", lambda device: True)
        self.check_each(self.problem("fp8", 4, 352, 160, activation="gpt_oss", biases=True))
        self.test_fp8_needs_no_allowance_where_e4m3_holds_the_tokens()


class TestTriton(suites.GpuSuite):
    backend, may_decline = "triton", False

    @suites.fp8_and_int4
    def test_float32(self, stored):
        self.check_each(self.problem(stored), dtype=torch.float32)

    def test_tall_tiles_give_the_same_bits_many_times(self):
        """Overwriting the registers of a running wgmma spoils rows at random."""
        problem = self.problem("mxfp4", 3, 2048, 768)
        inputs = problem.inputs(3000, 2)
        first = self.check(problem, *inputs)
        assert all(self.run(problem, *inputs).equal(first) for _ in range(200))

    def test_int8_rows_too_long_for_one_scale(self):
        self.check_each(self.problem("int8", 2, 4160, 128), 2)


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_weights_on_the_gpu_give_the_same_file(format, tmp_path):
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(3, 2, 200, 200, generator=generator)
    bias = torch.randn(2, 200, generator=generator)
    GpuExperts.from_weights(*weights, format, device="cpu", up_bias=bias).save(tmp_path / "cpu")
    layer = GpuExperts.from_weights(*weights.cuda(), format, up_bias=bias.cuda())
    layer.save(tmp_path / "gpu")
    assert (tmp_path / "gpu").read_bytes() == (tmp_path / "cpu").read_bytes()
    loaded = GpuExperts.load(tmp_path / "cpu")
    assert loaded.device == layer.device == weights.cuda().device
    layers.assert_same_bits(loaded.dequantize(1)[2], layer.dequantize(1)[2])


def test_compiled_cuda_graphs_do_not_copy_the_weights():
    problem = layers.random_problem("fp8", "cuda", 3, 2048, 768)
    pools = {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()}
    compiled = torch.compile(lambda *inputs: problem.layer(*inputs), mode="reduce-overhead")
    for seed in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        inputs = problem.inputs(1, seed=seed)
        layers.assert_same_bits(compiled(*inputs), problem.layer(*inputs))
    # A graph reads a private copy of each input whose address it does not trust.
    segments = torch.cuda.memory_snapshot()
    pooled = sum(s["total_size"] for s in segments if s["segment_pool_id"] not in pools)
    assert 0 < pooled < problem.layer.nbytes
