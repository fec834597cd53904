"""The tokens that a model is calibrated on."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import torch
import transformers

from moekit.kernels.base.torch.checks import check_integer

DEFAULT_TOKENS = 8192
# With fewer, even a dense layer's inputs say too little about the directions that they vary in.
MIN_TOKENS = 1024
_CONTEXT = 512


@dataclasses.dataclass(frozen=True)
class Sample:
    sequences: torch.Tensor
    record: dict[str, Any]  # What a packed folder says of it.


@dataclasses.dataclass(frozen=True)
class Text:
    path: Path
    content: str
    sha256: str

    def sample(self, model: str | Path, tokens: int | None = None) -> Sample:
        """At most `tokens` tokens, in sequences that are spread evenly over the whole text."""
        tokens = DEFAULT_TOKENS if tokens is None else tokens
        check_integer("calibration_tokens", tokens, MIN_TOKENS)
        try:
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                model, trust_remote_code=False
            )
        except Exception as error:  # Each kind of tokenizer has its own kinds.
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(f"calibration needs the tokenizer of {model}: {cause}") from error
        ids = tokenizer(self.content, verbose=False)["input_ids"]
        if len(ids) < MIN_TOKENS:
            raise ValueError(
                f"the calibration text {self.path} is too short: it has {len(ids)} tokens, and "
                f"at least {MIN_TOKENS} are needed"
            )
        count = min(len(ids), tokens) // _CONTEXT
        starts = (index * (len(ids) - _CONTEXT) // (count - 1) for index in range(count))
        sequences = torch.tensor([ids[start : start + _CONTEXT] for start in starts], device="cpu")
        if ids[0] == tokenizer.bos_token_id:  # Such a model has never seen a sequence without it.
            sequences[:, 0] = ids[0]
        record = {
            "text": self.path.name,
            "text_sha256": self.sha256,
            "tokens": sequences.numel(),
            "context": _CONTEXT,
        }
        return Sample(sequences, record)


def read_text(path: Path) -> Text:
    data = path.expanduser().read_bytes()
    try:
        content = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"the calibration text {path} is not UTF-8: {error}") from None
    if not content.strip():
        raise ValueError(f"the calibration text {path} is empty")
    return Text(path, content, hashlib.sha256(data).hexdigest())
