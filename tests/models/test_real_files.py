"""Files that others made: a published checkpoint, and the output of llama.cpp's own converter."""

import pytest
import torch
import transformers

from moekit.bench.models import divergence, real_model
from moekit.bench.peers import ggml_build, llama_cpp
from moekit.kernels import load_model
from moekit.kernels.checkpoints import Files
from moekit.kernels.models import load_tokenizer, pack_model
from tests import support
from tests.models import tiny

pytestmark = pytest.mark.real_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# The converter knows tokenizers by their hash, and the tiny models' one is not among them.
CONVERT_WITHOUT_VOCABULARY = """
import json, pathlib, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import conversion, gguf
for folder in map(pathlib.Path, sys.argv[2:]):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    converter = conversion.get_model_class(name)
    converter.set_vocab = lambda self: None
    converter(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf").write()
"""


def test_granite_stays_close_to_float32_and_answers():
    reference = real_model.RealModel(GRANITE)
    tokens = reference.tokenize(real_model.SAMPLE_TEXT)[:1024].view(4, 256)
    wanted = reference.logits(tokens, reference.float32_experts).flatten(0, 1)
    for format, limit in {"int4": 0.06, "int8": 0.003}.items():
        model = load_model(GRANITE, format=format, dtype=torch.float32)
        assert divergence.by_token(wanted, model(tokens).logits.flatten(0, 1))["kl"].mean() <= limit
    chat = transformers.pipeline("text-generation", model=model, tokenizer=GRANITE, device="cpu")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (result,) = chat(question, max_new_tokens=12, do_sample=False)
    assert "Paris" in result["generated_text"][-1]["content"]


def test_gguf_from_the_real_converter(tmp_path):
    folders = [tiny.copy(family, tmp_path / family) for family in tiny.FAMILIES]
    source = ggml_build.fetch_source("")
    result = support.run_python("-c", CONVERT_WITHOUT_VOCABULARY, source, *folders)
    assert result.returncode == 0, result.stderr
    for folder in folders:
        (folder / "model.safetensors").unlink()
        model = load_model(folder / "model.gguf", format="bf16")
        tiny.assert_matches(model, tiny.build(folder.name), "bf16")
        (folder / "config.json").unlink()
        # llama.cpp always normalises Qwen3's routing weights, as all its published models ask.
        settings = {"norm_topk_prob": True} if folder.name == "qwen3_moe" else {}
        model = load_model(folder / "model.gguf", format="bf16")
        tiny.assert_matches(model, tiny.build(folder.name, **settings), "bf16")


@pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="has no GGUF tokenizer")
def test_granites_gguf_alone_agrees_with_llama_cpp(tmp_path):
    if not llama_cpp.library_path("native").exists():
        pytest.skip("needs llama.cpp, which //bench:model builds with --build_llama_cpp")
    (files := Files.find(GRANITE, None)).read_safetensors()
    path = tmp_path / "granite.gguf"
    path.symlink_to(llama_cpp.gguf_files(files.folder, ["Q4_0"], "native")["Q4_0"])
    original = transformers.AutoTokenizer.from_pretrained(GRANITE)
    text = (
        real_model.SAMPLE_TEXT.read_text()[:4000] + "\n\n  12345 + 6.5 = caf\u00e9 <|end_of_text|>"
    )
    tokens = original(text)["input_ids"]

    peer = llama_cpp.LlamaCpp("native", threads=2, sequences=1)
    peer.load(llama_cpp.Source(path, top_k=8))
    wanted = torch.from_numpy(peer.prefill_logits(tokens[:128], 128))
    logits = load_model(path)(torch.tensor([tokens[:128]])).logits[0]
    # Both round their activations to 8 bits, in different ways, which also changes some routing.
    assert divergence.by_token(wanted, logits)["kl"].mean() <= 0.02

    pack_model(path, tmp_path / "packed")
    assert torch.equal(
        load_model(tmp_path / "packed")(torch.tensor([tokens[:128]])).logits[0], logits
    )
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    for tokenizer in (load_tokenizer(path), load_tokenizer(tmp_path / "packed")):
        assert tokenizer(text)["input_ids"] == tokens
        assert tokenizer.decode(tokens) == original.decode(tokens)
        assert tokenizer.apply_chat_template(chat) == original.apply_chat_template(chat)
