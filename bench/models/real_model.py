"""A transformers checkpoint's expert layers, and their inputs on real text."""

import contextlib
import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from moekit._cli import UsageError
from moekit._machine import require_memory
from moekit.bench.harness.workload import Batch, LayerWeights
from moekit.bench.peers import torch_loop
from moekit.bench.shapes import Shape

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SAMPLE_TEXT = Path(__file__).parent / "sample_text.txt"

# (layer index, float32 inputs) -> the experts' output
Experts = Callable[[int, Batch], torch.Tensor]


class _Stop(Exception):
    """The remaining layers are not needed."""


class RealModel:
    """Runs in float32, but leaves the experts in the checkpoint's type, mapped from its files."""

    def __init__(self, name: str) -> None:
        try:
            import transformers
        except ImportError as error:
            raise UsageError("--model needs transformers: pip install transformers") from error
        transformers.logging.disable_progress_bar()
        self.name = name
        # A shell leaves the ~ of --model=~/folder as it is.
        path = os.path.expanduser(name)
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(path)
            self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(path, dtype="auto")
        except Exception as error:  # Each file format and the hub have their own kinds.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise UsageError(f"cannot load --model={name}: {cause}") from error
        self._model.requires_grad_(False)
        self._modules = [m for m in self._model.modules() if hasattr(m, "is_concatenated")]
        if not self._modules or not all(map(_is_plain_swiglu, self._modules)):
            raise UsageError(f"--model={name} has no unquantised SiLU experts without biases")
        top_k = self._model.config.get_text_config().num_experts_per_tok
        self.layers = [
            LayerWeights.of(module.gate_up_proj.data, module.down_proj.data, top_k)
            for module in self._modules
        ]
        for module in self._modules:
            del module.gate_up_proj, module.down_proj
        self._model.float()

    @property
    def shape(self) -> Shape:
        return self.layers[0].shape

    def fingerprint(self) -> str:
        """Tells checkpoints of one name apart, by configuration and a sample of each tensor."""
        digest = hashlib.sha256(self._model.config.to_json_string().encode())
        experts = [rows for layer in self.layers for rows in (layer.gate_up_rows, layer.down_rows)]
        for tensor in (*self._model.parameters(), *experts):
            values = tensor.flatten()
            digest.update(values[:: len(values) // 64 + 1].float().numpy().tobytes())
        return digest.hexdigest()

    def tokenize(self, path: Path) -> torch.Tensor:
        return tokenize(self._tokenizer, path)

    def sequences(self, path: Path, count: int, length: int) -> torch.Tensor:
        """The text's first `count` tokens, in rows of `length`, or in one row if they are fewer."""
        length = min(length, count)
        if count % length:
            raise UsageError(f"{count} tokens do not fill whole sequences of {length}")
        tokens = self.tokenize(path)
        if len(tokens) < count:
            raise UsageError(f"{count} tokens are needed, but {path.name} has only {len(tokens)}")
        vocabulary = self._model.config.get_text_config().vocab_size
        require_memory(8 * count * vocabulary, f"comparing the logits of {count} tokens")
        return tokens[:count].view(-1, length)

    def float32_experts(self, layer: int, batch: Batch) -> torch.Tensor:
        weights, experts = self.layers[layer], self.shape.num_experts
        gate_up = weights.gate_up_rows.unflatten(0, (experts, -1))
        down = weights.down_rows.unflatten(0, (experts, -1))
        return torch_loop.forward(gate_up, down, batch.x, batch.ids, batch.weights)

    def logits(self, sequences: torch.Tensor, experts: Experts, last: int = 0) -> torch.Tensor:
        """Runs [sequences, length] token ids, calling `experts` once for each layer.

        With `last`, only so many tokens of each sequence get logits.
        """

        def forward(layer: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Any:
            return experts(layer, Batch(x, ids, weights.float()))

        for layer, module in enumerate(self._modules):
            module.forward = functools.partial(forward, layer)
        with torch.no_grad():
            logits: torch.Tensor = self._model(
                sequences, use_cache=False, logits_to_keep=last
            ).logits
        return logits

    def capture(self, tokens: torch.Tensor, layers: int) -> list[Batch]:
        """The inputs of the first expert layers on one sequence."""
        captured = []

        def record(layer: int, batch: Batch) -> torch.Tensor:
            captured.append(dataclasses.replace(batch, x=batch.x.bfloat16()))
            if len(captured) == layers:
                raise _Stop
            return self.float32_experts(layer, batch)

        with contextlib.suppress(_Stop):
            self.logits(tokens[None], record)
        return captured


def tokenize(tokenizer: Any, path: Path) -> torch.Tensor:
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read the text in {path}: {error}") from error
    return torch.tensor(tokenizer(text, verbose=False)["input_ids"], dtype=torch.int64)


def _is_plain_swiglu(module: Any) -> bool:
    if module.is_transposed or module.has_bias or not (module.has_gate and module.is_concatenated):
        return False
    if module.down_proj.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return False
    gate_up = torch.linspace(-50, 50, 200)[None]
    gate_up = torch.cat([gate_up, gate_up.roll(50)], dim=-1)
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.allclose(module._apply_gate(gate_up), torch.nn.functional.silu(gate) * up)
