"""The commands on a GGUF file that has nothing beside it."""

import signal

import pytest
import torch
import transformers

from moekit.kernels import load_model
from moekit.kernels.models import estimates, read_outline
from tests.serving.server import running

gguf = pytest.importorskip("gguf")

LETTERS = "abcdefghijklmnopqrstuvwxyz"
TOKENS = ["<s>", "</s>", "<user>", "<bot>", "ab", *LETTERS]
TEMPLATE = "{% for m in messages %}<user>{{ m.content }}{% endfor %}<bot>"
PROMPT = [TOKENS.index(token) for token in ("<user>", "c", "ab", "<bot>")]
EXPERTS, HIDDEN = 4, 64

needs_its_tokenizer = pytest.mark.skipif(
    transformers.__version__.startswith("5.17."), reason="has no GGUF tokenizer"
)


def write(path, end_of_turn=1):
    """One layer of a random Mixtral, with Q4_0 experts."""
    writer, generator = gguf.GGUFWriter(path, "llama"), torch.Generator().manual_seed(0)
    writer.add_block_count(1)
    writer.add_context_length(64)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(2)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(TOKENS)
    writer.add_token_merges(["a b"])
    controls = [number < 4 or number == end_of_turn for number in range(len(TOKENS))]
    writer.add_token_types([gguf.TokenType["CONTROL" if c else "NORMAL"] for c in controls])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_eot_token_id(end_of_turn)
    writer.add_chat_template(TEMPLATE)
    shapes = dict.fromkeys(["token_embd", "output"], (len(TOKENS), HIDDEN))
    shapes |= dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], (HIDDEN,))
    shapes |= {f"blk.0.attn_{part}": (HIDDEN, HIDDEN) for part in ("q", "k", "v", "output")}
    shapes |= {"blk.0.ffn_gate_inp": (EXPERTS, HIDDEN)}
    shapes |= {f"blk.0.ffn_{p}_exps": (EXPERTS, HIDDEN, HIDDEN) for p in ("gate", "up", "down")}
    for name, shape in shapes.items():
        values = torch.randn(shape, generator=generator).numpy()
        kind = gguf.GGMLQuantizationType["Q4_0" if "exps" in name else "F32"]
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def model_and_answer(tmp_path_factory):
    """The file names the answer's third token as the end of a turn."""
    path = write(tmp_path_factory.mktemp("gguf") / "model.gguf")
    model = load_model(path, dense_format="int8")
    *tokens, last = model.generate(torch.tensor([PROMPT]), max_new_tokens=3)[
        0, len(PROMPT) :
    ].tolist()
    assert len(tokens) == 2 and min(tokens) >= 4 and last not in (*tokens, *PROMPT)
    return write(path, last), "".join(TOKENS[token] for token in tokens)


@needs_its_tokenizer
def test_chat_takes_its_tokenizer_template_and_stop_tokens(piped, model_and_answer):
    path, answer = model_and_answer
    status, out, err = piped("cab", path)
    assert (status, out) == (0, answer + "\n")
    assert "4 prompt tokens" in err and "3 generated" in err


@needs_its_tokenizer
@pytest.mark.slow
def test_it_is_served_under_its_path(model_and_answer, tmp_path):
    path, answer = model_and_answer
    with running(tmp_path, path, "--device=cpu", stop=signal.SIGTERM) as server:
        assert [model.id for model in server.client.models.list()] == [str(path)]
        (choice,) = server.ask([{"role": "user", "content": "cab"}]).choices
    assert (choice.message.content, choice.finish_reason) == (answer, "stop")
    assert "leaked" not in server.log.read_text()


def test_info_lists_the_formats_that_differ(model_and_answer):
    path, _ = model_and_answer
    found = estimates(read_outline(path), 1, torch.device("cpu"))
    assert [each.format for each in found] == ["int4"] * 3 + ["bf16"]
    held = load_model(path, dense_format="int8").get_memory_footprint(return_buffers=False)
    assert found[1].host_bytes == pytest.approx(held, rel=0.1)
