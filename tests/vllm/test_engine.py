"""The plug-in in a real vLLM. MOEKIT_VLLM_PYTHON names a Python that has vLLM and moekit."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers

from moekit.bench.models import divergence, real_model
from moekit.kernels import load_model
from tests import support

PYTHON = os.getenv("MOEKIT_VLLM_PYTHON")
pytestmark = [
    pytest.mark.real_model,
    pytest.mark.skipif(not PYTHON, reason="MOEKIT_VLLM_PYTHON is not set"),
]

# These keep vLLM small, on loopback, and from reporting its use.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


@pytest.mark.parametrize(
    "formats", [{}, {"format": "int4", "dense_format": "exact"}], ids=["default", "int4"]
)
def test_granites_logits_are_load_models(formats, tmp_path):
    name, output = real_model.DEFAULT_MODEL, tmp_path / "logprobs.pt"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = real_model.tokenize(tokenizer, real_model.SAMPLE_TEXT)[:48]
    options = {"quantization": "moekit", "additional_config": {"moekit": formats}}
    arguments = name, json.dumps(options), json.dumps(tokens.tolist()), output
    script = Path(__file__).with_name("run_engine.py")
    done = support.run(PYTHON, script, *arguments, env=ENVIRONMENT)
    assert done.returncode == 0, done.stdout + done.stderr
    same = {"format": "int4"} if formats else {"format": "int8", "dense_format": "int8"}
    wanted = load_model(name, **same)(tokens[None]).logits[0, :-1]
    kl = divergence.by_token(wanted, torch.load(output))["kl"].mean()
    print(f"KL from load_model: {kl:.2g}")
    # vLLM computes in bf16, for which `bench model` allows 0.005, and the two round their 8-bit
    # activations differently, which costs as much again. The wrong format would give 0.04.
    assert kl < 0.01
