"""Chat, serve, info and `from_pretrained` on a machine with a GPU."""

import concurrent.futures
import itertools
import re
import signal

import pytest
import torch
import transformers

from moekit.golden.compare import Tolerance, assert_close
from moekit.golden.cpu_moe import layer_tolerance
from moekit.kernels import CpuPool, load_model
from moekit.kernels.models import read_outline
from moekit.kernels.models._module import PackedExperts
from moekit.kernels.models.serving import PrefixCache, Source
from moekit.tools import _conversation, _model_info
from tests.models import tiny
from tests.serving import chatty
from tests.serving.server import running

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:decoding without")]

PLACEMENTS = "auto", 4, 0
EXACT = {"format": "bf16", "dtype": "float32"}
# Two layers in bf16, whose kernels differ between a prompt and a decoded token.
BF16 = Tolerance(row=0.04, element=0.16)


@pytest.mark.parametrize("folder", [chatty.folder, chatty.packed])
def test_the_default_is_int4_on_the_gpu_in_a_graph(folder):
    model = Source(str(folder())).load()
    assert (model.device.type, model.dtype) == ("cuda", torch.bfloat16)
    assert "CUDA graph of the fused step" in repr(model)
    for experts in tiny.experts_of(model):
        assert experts.cpu_layer is None and experts.gpu_layer.format == "int4"


def test_quantised_dense_layers_choose_the_cpu():
    assert Source(str(chatty.folder()), dense_format="int8").load().device.type == "cpu"


@pytest.mark.parametrize(
    ("gpu_experts", "options", "tolerance"),
    [
        *((gpu_experts, {}, BF16) for gpu_experts in PLACEMENTS),
        ("auto", EXACT, tiny.FLOAT32),
        # A CPU with bf16 instructions rounds these experts' activations to bf16.
        (4, EXACT, layer_tolerance("bf16")),
        (0, EXACT, layer_tolerance("bf16")),
    ],
)
def test_each_turn_has_the_logits_of_a_fresh_run(gpu_experts, options, tolerance, tmp_path):
    folder = tiny.without_routing_choices("mixtral", tmp_path)
    model = Source(str(folder), threads=1, gpu_experts=gpu_experts, **options).load()
    model.generation_config.eos_token_id = None
    cache = PrefixCache(model)

    def turn(ids, reused):
        seen = []

        def note(_, scores):
            seen.append(scores.clone())
            return scores

        # A criterion, as in both commands, ends the answer with a step started ahead.
        ends = {"stopping_criteria": [lambda *_, **__: len(seen) == 12], "max_new_tokens": 50}
        found = cache.generate(ids, logits_processor=[note], **ends)
        assert cache.reused == reused
        wanted = model(found[:, :-1]).logits[0, -12:]
        assert_close(torch.cat(seen).cpu(), wanted.float().cpu(), tolerance)
        return found

    def longer(ids, tokens):
        return torch.cat([ids, tiny.tokens(tokens, 1, seed=tokens).cuda()], dim=1)

    first = turn(tiny.tokens(10, 1).cuda(), 0)
    second = turn(longer(first, 7), 21)
    turn(second[:, :29], 28)
    third = turn(longer(second[:, :5], 500), 5)  # Its answer outgrows the cache's buffers.
    turn(third, 516)


@pytest.mark.parametrize("gpu_experts", PLACEMENTS)
def test_a_chat_survives_ctrl_c(gpu_experts, monkeypatch, capsys):
    source = Source(str(chatty.folder()), threads=1, gpu_experts=gpu_experts)

    def chat(max_tokens):
        capsys.readouterr()
        conversation = _conversation.Conversation(source, None, max_tokens, 0)
        return [conversation.answer(text) for text in ("w10 w11", "w12")], *capsys.readouterr()

    whole, wanted, _ = chat(6)
    note = _conversation._Printer.__call__

    def press_at_the_sixth_token(printer, *arguments, **options):
        if len(printer.times) == 5:
            signal.raise_signal(signal.SIGINT)
        return note(printer, *arguments, **options)

    monkeypatch.setattr(_conversation._Printer, "__call__", press_at_the_sixth_token)
    cut, found, figures = chat(9000)
    assert (whole, cut, found) == ([True, True], [False, False], wanted)
    assert re.findall(r"(\d+) from the cache", figures) == ["0", "9"]


@pytest.mark.parametrize("gpu_experts", PLACEMENTS)
def test_ctrl_c_in_a_prompt_leaves_the_model_working(gpu_experts, monkeypatch, capsys):
    source = Source(str(chatty.folder()), threads=1, gpu_experts=gpu_experts)
    conversation = _conversation.Conversation(source, None, 6, 0)
    forward = PackedExperts.forward

    def press_in_the_second_layer(experts, *arguments, **options):
        if next(calls) == 1:
            signal.raise_signal(signal.SIGINT)
        return forward(experts, *arguments, **options)

    with monkeypatch.context() as patch:
        calls = itertools.count()
        patch.setattr(PackedExperts, "forward", press_in_the_second_layer)
        assert not conversation.answer("w9 " * 1500)
    capsys.readouterr()
    assert conversation.answer("w10 w11")
    wanted = chatty.answer(chatty.turns("w10 w11"), 6, source.load())
    assert capsys.readouterr().out == wanted + "\n"


@pytest.mark.parametrize("gpu_experts", [4, "auto"])
def test_a_server_gives_each_client_what_it_gets_alone(gpu_experts, tmp_path):
    prompts = [chatty.turns("w30 w31 " * n + f"w{40 + n}") for n in range(8)]
    with running(tmp_path, chatty.folder(), f"--gpu_experts={gpu_experts}") as server:
        alone = [server.text(prompt) for prompt in prompts]
        with server.ask(stream=True, max_tokens=19000) as stream:  # This client hangs up.
            next(chunk for chunk in stream if chunk.choices[0].delta.content)
        with concurrent.futures.ThreadPoolExecutor(8) as clients:
            together = list(clients.map(server.text, prompts, [False, True] * 4))
        sampled = [server.text(temperature=2, seed=seed) for seed in (1, 1, 2)]
        assert sampled[0] == sampled[1] != sampled[2]
        first = "w50 w51 w52 " * 50
        server.text(chatty.turns(first, server.text(chatty.turns(first)), "w60"))
        assert server.wait_for(r"\b167 prompt tokens, (\d+) from the cache") == ("163",)
        assert "without a CUDA graph" not in server.log.read_text()
    source = Source(str(chatty.folder()), threads=1, gpu_experts=gpu_experts)
    model = source.load()
    wanted = [chatty.answer(prompt, 12, model) for prompt in prompts]
    assert together == alone == wanted and len(set(alone)) > 4


def test_from_pretrained_takes_the_gpu():
    model = transformers.AutoModelForCausalLM.from_pretrained(chatty.packed(), device_map="auto")
    wanted, ids = load_model(chatty.packed(), device="cuda", gpu_experts="auto"), tiny.tokens()
    assert repr(model) == repr(wanted) and "CUDA graph of the fused step" in repr(model)
    assert torch.equal(*(each.generate(ids.cuda(), max_new_tokens=4) for each in (model, wanted)))


def test_info_has_a_table_for_the_gpu(monkeypatch):
    monkeypatch.setattr(_model_info, "read_bandwidth", lambda pool: 1e10)
    text = "\n".join(_model_info.describe("tiny", read_outline(chatty.folder()), 64, CpuPool(1)))
    assert re.search(r"experts on it.*\n +int4 +100% .* yes", text)
