"""`load_tokenizer`."""

import os
from typing import Any

import transformers

from moekit.kernels.checkpoints import open_gguf
from moekit.kernels.models._checkpoint import PathLike, find_files
from moekit.kernels.models._from_gguf import has_tokenizer, read_tokenizer


def load_tokenizer(
    name_or_dir: PathLike, *, gguf_file: PathLike | None = None, revision: str | None = None
) -> Any:
    """Returns the tokenizer, with its chat template, of what `load_model` loads from these."""
    files, gguf_file = find_files(name_or_dir, gguf_file, revision)
    if gguf_file is None or has_tokenizer(files):
        return transformers.AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
    return read_tokenizer(open_gguf(files, os.fspath(gguf_file)).first_part)
