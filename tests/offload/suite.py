"""What holds both on a GPU and in Triton's interpreter."""

import threading

import pytest
import torch

from moekit.golden.compare import EXACT, assert_close
from moekit.golden.cpu_moe import expert_layer, layer_tolerance
from moekit.kernels import CpuExperts, CpuPool
from moekit.kernels.cpu_moe import Mailbox
from moekit.kernels.models import offload
from moekit.kernels.models.offload import CpuLayer, Offload, _hand_over, _streaming

EXPERTS, HIDDEN, WIDTH = 8, 128, 64
KERNELS = "moekit.kernels.models.offload._by_kernels"
ALL = range(EXPERTS)
# As in a packed model whose experts 1 and 4 live on the GPU.
GAPS = [0, -1, 2, 3, -1, 5, 6, 7]


def make_layer(seed=0, format="int8", **options):
    generator = torch.Generator().manual_seed(seed)
    gate, up, down = torch.randn(3, EXPERTS, WIDTH, HIDDEN, generator=generator) / HIDDEN**0.5
    bias = torch.randn(EXPERTS, HIDDEN, generator=generator) / 4
    options.setdefault("pool", CpuPool(2))
    return CpuExperts.from_weights(gate, up, down.mT, format, down_bias=bias, **options)


def on_cpu(layer, x, ids, weights):
    slots = torch.tensor([*layer.slots, -1])[ids.cpu()]
    return layer.experts(x.cpu(), slots, weights.cpu())


def assert_right(y, layer, x, ids, weights):
    experts, slots = layer.experts, torch.tensor([*layer.slots, -1])[ids.cpu()]
    wanted = expert_layer(
        x.cpu(), slots, weights.cpu(), experts.dequantize, EXPERTS, **experts.biases
    )
    assert_close(y, wanted, layer_tolerance("int8", x.dtype, width=WIDTH), dtype=x.dtype)


class Suite:
    device: torch.device
    dtypes: tuple[torch.dtype, ...]

    def batch(self, tokens, seed=0, dtype=None):
        generator, dtype = torch.Generator().manual_seed(seed), dtype or self.dtypes[0]
        x = torch.randn(tokens, HIDDEN, generator=generator).to(dtype)
        weights, ids = torch.randn(tokens, EXPERTS, generator=generator).softmax(-1).topk(3)
        return x.to(self.device), ids.to(self.device), weights.to(self.device, dtype)

    def test_a_hand_over_gives_the_cpu_s_own_bits(self, monkeypatch):
        monkeypatch.setattr(_hand_over, "_TOKENS", 40)
        monkeypatch.setattr(f"{KERNELS}._FEW_VALUES", 30 * HIDDEN)
        monkeypatch.setattr(f"{KERNELS}._PROGRAMS", 2)
        layers = [CpuLayer(make_layer(0), ALL), CpuLayer(make_layer(1), GAPS)]
        both = Offload(layers)
        for dtype in self.dtypes:
            for seed, tokens in enumerate([1, 0, 17, 43]):
                x, ids, weights = self.batch(tokens, seed, dtype)
                ids[::5, 0], ids[1::5, 1] = -1, EXPERTS
                y = both.run(0, x, ids, weights)
                assert torch.equal(y.cpu(), on_cpu(layers[0], x, ids, weights))
                y = both.run(1, x, ids, weights, x.clone)
                assert torch.equal(y.cpu(), on_cpu(layers[1], x, ids, weights) + x.cpu())

    def test_a_failure_raises_before_the_last_layer_returns_and_then_passes(self):
        layers = [CpuLayer(make_layer(), ALL)] * 2
        both, (x, ids, weights) = Offload(layers), self.batch(2)
        for failing in (0, 1):
            with pytest.raises(ValueError, match=r"CPU's experts failed.*token 0 has 4\d"):
                for layer in (0, 1):
                    both.run(layer, x, ids + 40 * (layer == failing), weights)
            assert_close(both.run(1, x, ids, weights), on_cpu(layers[1], x, ids, weights), EXACT)

    def test_a_failure_reaches_its_thread_though_another_has_seen_it(self):
        model, (x, ids, weights) = torch.nn.Module(), self.batch(2)
        model.offload, seen = Offload([CpuLayer(make_layer(), ALL)] * 2), []
        assert model.offload.run(0, x, ids - 9, weights).isnan().all()

        def check():
            try:
                offload.check(model)
            except ValueError as error:
                seen.append(error)

        (other := threading.Thread(target=check)).start()
        other.join()
        for _ in range(2):
            check()
        assert len(seen) == 2

    def test_a_call_that_is_abandoned_leaves_the_next_right(self):
        layer = CpuLayer(make_layer(), ALL)
        one = Offload([layer])

        def interrupt():
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            one.run(0, *self.batch(9), interrupt)
        inputs = self.batch(3, seed=1)
        assert_close(one.run(0, *inputs), on_cpu(layer, *inputs), EXACT)

    def test_a_wait_ends_if_no_answer_comes(self, monkeypatch):
        one, inputs = Offload([CpuLayer(make_layer(), ALL)]), self.batch(1)
        hand_over = one.prepare(inputs[0]).hand_over
        unserved = Mailbox(4 * HIDDEN, 3, pinned=self.device.type == "cuda")
        hand_over._eager = type(hand_over._eager)(unserved, self.device)
        monkeypatch.setattr(f"{KERNELS}._TIMEOUT_SECONDS", 0)
        with pytest.raises(RuntimeError, match="did not answer"):
            one.run(0, *inputs)

    def test_requests_that_cross_are_an_error(self):
        one, inputs = Offload([CpuLayer(make_layer(), ALL)]), self.batch(1)
        route = one.prepare(inputs[0])
        with pytest.raises(RuntimeError, match="ran at once"):
            one.run(0, *inputs, lambda: route.hand_over.run(0, *inputs, route.slots[0]))

    @pytest.mark.parametrize("buffer_experts", [3, 4, 8])
    def test_streamed_experts_are_right_and_each_is_copied_once(self, buffer_experts, monkeypatch):
        layers = [CpuLayer(make_layer(n), slots) for n, slots in enumerate([ALL, GAPS, ALL])]
        size = layers[0].expert_bytes
        monkeypatch.setattr(_streaming, "_BUFFER_BYTES", buffer_experts * size)
        copy, copied = _streaming._Piece.copy, []
        monkeypatch.setattr(
            _streaming._Piece, "copy", lambda piece, n: (copied.append(n), copy(piece, n))
        )
        three, inputs = Offload(layers, 0.5), self.batch(12)
        for share, most in (0.5, 4 + 3 + 4), (1, 8 + 6 + 8), (0.125, 1 + 1 + 1):
            three.share, copied[:] = share, []
            outputs = [three.run(index, *inputs) for index in range(3)]
            assert most - 2 * buffer_experts <= sum(copied) <= most and copied
            for y, layer in zip(outputs, layers, strict=True):
                assert_right(y, layer, *inputs)
                assert not torch.equal(y.cpu(), on_cpu(layer, *inputs))
            for index in (2, 0, 0):  # Any order finds its bytes.
                assert torch.equal(three.run(index, *inputs), outputs[index])
        held = sum(buffer.memory.nbytes for buffer in three._route.streamer._buffers)
        assert held == offload.buffer_bytes(size, EXPERTS) == 2 * buffer_experts * size

    def test_few_tokens_stay_on_the_cpu(self):
        layer, inputs = CpuLayer(make_layer(), ALL), self.batch(10)
        assert_close(Offload([layer], 1).run(0, *inputs), on_cpu(layer, *inputs), EXACT)

    def test_the_resident_experts_are_added_to_the_streamed(self):
        layer, inputs = CpuLayer(make_layer(), GAPS), self.batch(12)
        rest = CpuLayer(layer.experts, [slot if GAPS[slot] < 0 else -1 for slot in ALL])
        one, resident = Offload([layer], 1), on_cpu(rest, *inputs).to(self.device)
        for one.share in (1, 0.5):
            y = one.run(0, *inputs, lambda: resident)
            assert_right(y, CpuLayer(layer.experts, ALL), *inputs)
