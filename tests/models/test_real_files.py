"""Files that others made: a published checkpoint, and the output of llama.cpp's own converter."""

import pytest
import torch
import transformers

from moekit.bench.models import divergence, real_model
from moekit.bench.peers import ggml_build
from moekit.kernels import load_model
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
