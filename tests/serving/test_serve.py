"""`moekit serve`, through the real `openai` client. All the tests share one server."""

import concurrent.futures
import json
import re
import socket
import urllib.request

import openai
import pytest

from tests import support
from tests.serving import chatty, recipes
from tests.serving.server import COMMAND, HELLO, running


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("server")
    with running(scratch, chatty.folder(), "--device=cpu", alias="tiny") as server:
        yield server


both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
def test_the_text_is_that_of_generate_in_the_fast_formats(server, stream):
    assert server.text(stream=stream) == chatty.answer(HELLO, 12)


def test_usage_counts(server):
    reply = server.ask()
    *_, last = server.ask(stream=True, stream_options={"include_usage": True})
    for usage in (reply.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (5, 12, 17)
    assert reply.choices[0].finish_reason == "length"


@both_ways
def test_the_text_ends_before_a_stop_string(server, stream):
    whole = chatty.answer(HELLO, 12)
    stop = " " + " ".join(whole.split()[5:7])
    wanted = whole[: whole.index(stop)]
    assert wanted and server.text(stream=stream, stop=["never", stop]) == wanted
    reply = server.ask(stop=stop)
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.completion_tokens == len(wanted.split())


def test_a_client_that_hangs_up_stops_its_answer(server):
    with server.ask(chatty.turns("w20 " * 31), stream=True, max_tokens=19000) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    assert server.text() == chatty.answer(HELLO, 12)
    (generated,) = server.wait_for(r"\b33 prompt tokens, \d+ from the cache; (\d+) generated")
    assert int(generated) < 5000


def test_a_prompt_past_the_context_is_refused(server):
    messages = chatty.turns("w7 " * chatty.CONTEXT)
    with pytest.raises(openai.BadRequestError) as refusal:
        server.text(messages)
    assert re.search(f"20002 tokens.* {chatty.CONTEXT}", refusal.value.response.text)
    with pytest.raises(openai.APIError):
        server.text(messages, stream=True)
    assert server.text() == chatty.answer(HELLO, 12)


def test_bad_settings_are_refused(server):
    two = {"generation_config": json.dumps({"do_sample": True, "num_return_sequences": 2})}
    for options in ({"stop": [""]}, {"max_tokens": 0}, {"temperature": -1}, {"extra_body": two}):
        with pytest.raises(openai.BadRequestError):
            server.ask(**options)


def test_a_temperature_turns_sampling_on(server):
    first, again, other = (server.text(temperature=2, seed=seed) for seed in (1, 1, 2))
    assert other != first == again != server.text(temperature=0) == chatty.answer(HELLO, 12)


def test_a_logit_bias_may_be_an_integer(server):
    assert server.text(logit_bias={"77": 100}).split() == ["w77"] * 12


def test_eight_clients_at_once_get_what_each_gets_alone(server):
    prompts = [chatty.turns("w30 w31 " * n + f"w{40 + n}") for n in range(8)]
    with concurrent.futures.ThreadPoolExecutor(8) as clients:
        together = list(clients.map(server.text, prompts, [False, True] * 4))
    assert together == [chatty.answer(prompt, 12) for prompt in prompts]
    assert len(set(together)) > 4


def test_a_conversation_is_not_read_twice(server):
    first = "w50 w51 w52 " * 50
    messages = chatty.turns(first, server.text(chatty.turns(first)), "w60")
    assert server.text(messages) == chatty.answer(messages, 12)
    assert server.wait_for(r"\b167 prompt tokens, (\d+) from the cache") == ("163",)


def test_it_serves_the_named_model_only(server):
    assert [model.id for model in server.client.models.list()] == [server.name]
    with pytest.raises(openai.BadRequestError):
        server.ask(model=str(chatty.packed()))
    body = json.dumps({"model": str(chatty.packed())}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{server.url}/load_model", body, headers)
    with urllib.request.urlopen(request) as reply:
        events = reply.read().decode()
    assert '"error"' in events and '"ready"' not in events


def test_plain_completions(server):
    reply = server.client.completions.create(
        model=server.name, prompt="w4 w10 w11 w12 w5", max_tokens=12
    )
    assert reply.choices[0].text == chatty.answer(HELLO, 12)


def test_the_manuals_client(server, capsys):
    recipes.run("OpenAI(", {"http://127.0.0.1:8000": server.url, recipes.GRANITE: server.name})
    assert capsys.readouterr().out.strip() == chatty.answer(recipes.QUESTION, 100)


def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = support.run_python(*COMMAND, chatty.folder(), f"--port={taken.getsockname()[1]}")
    assert done.returncode == 2 and re.fullmatch(r".*cannot listen on .*\n", done.stderr)


@pytest.mark.slow
def test_a_model_that_cannot_load_is_one_line():
    done = support.run_python(*COMMAND, chatty.packed(), "--port=0", "--format=int8")
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "is packed as int4" in done.stderr.splitlines()[-1]
