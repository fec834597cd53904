"""A tiny random model with a chat template, which never ends an answer by itself."""

import functools
import tempfile
from pathlib import Path

import transformers

from moekit.kernels import load_model
from moekit.kernels.models import load_tokenizer, pack_model
from tests.models import tiny

_TEMPLATE = (
    "{% for m in messages %}{{ {'user': 'w4', 'assistant': 'w5', 'system': 'w6'}[m.role] }} "
    "{{ m.content }} {% endfor %}{% if add_generation_prompt %}w5{% endif %}"
)
CONTEXT = 20000
_SCRATCH = tempfile.TemporaryDirectory(prefix="moekit-chatty-")


@functools.cache
def folder():
    path = tiny.copy("mixtral", Path(_SCRATCH.name, "model"))
    tiny.edit_config(path, max_position_embeddings=CONTEXT, eos_token_id=None, pad_token_id=None)
    transformers.GenerationConfig(bos_token_id=1).save_pretrained(path)
    (path / "chat_template.jinja").write_text(_TEMPLATE)
    return path


@functools.cache
def packed():
    pack_model(folder(), path := Path(_SCRATCH.name, "packed"), "int4", dense_format="int8")
    return path


@functools.cache
def _model():
    return load_model(folder(), "int4", dense_format="int8")


@functools.cache
def _tokenizer():
    return load_tokenizer(folder())


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def answer(messages, tokens, model=None):
    """What plain `generate` says, by default in the commands' formats for the CPU."""
    model, tokenizer = model or _model(), _tokenizer()
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=tokens)[0, -tokens:])
