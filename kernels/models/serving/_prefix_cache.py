"""`PrefixCache`."""

from typing import Any

import torch
import transformers
from torch import Tensor

from moekit.kernels.models.native import _transformers

# Settings under which `generate` does not grow one sequence in the cache that it is given.
_OTHER_MODES = (
    "cache_implementation",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "return_dict_in_generate",
)


class PrefixCache:
    """Generates for one sequence at a time, and reads only what differs from the last one.

    A common prefix of fewer than `shortest` tokens is read again.
    """

    def __init__(self, model: Any, shortest: int = 1) -> None:
        self._model, self._generate, self._shortest = model, model.generate, shortest
        self._cache_name = _transformers.cache_name(type(model).forward)
        layers = transformers.DynamicCache(config=model.config).layers
        # A recurrent state cannot be taken back to an earlier token.
        self._can_crop = all(type(layer) in _transformers.GROWING_LAYERS for layer in layers)
        self._cache: Any = None
        self._tokens = torch.empty(0, dtype=torch.int64)
        self.reused = 0  # The tokens of the last prompt that were not read again.

    def generate(self, input_ids: Tensor, **options: Any) -> Any:
        """As `model.generate`, for token ids of shape [1, tokens] without padding."""
        self.reused = 0
        if not (self._can_crop and self._is_plain(input_ids, options)):
            return self._generate(input_ids, **options)
        # If `generate` fails, nobody knows what the cache holds, so it is not put back.
        cache, self._cache = self._cache, None
        if cache is not None:
            # The last token always runs, because its logits are needed.
            common = _common_length(self._tokens, input_ids[0, :-1].cpu())
            self.reused = common if common >= self._shortest else 0
        if not self.reused:
            # Without a configuration, sliding layers keep every token too, and can be cropped.
            cache = transformers.DynamicCache()
        elif surplus := cache.get_seq_length() - self.reused:
            cache.crop(-surplus)
        sequences = self._generate(input_ids, **options, **{self._cache_name: cache})
        self._cache, self._tokens = cache, sequences[0, : cache.get_seq_length()].cpu().clone()
        return sequences

    def _is_plain(self, input_ids: Tensor, options: dict[str, Any]) -> bool:
        own, given = self._model.generation_config, options.get("generation_config")

        def setting(name: str) -> Any:
            values = options.get(name), getattr(given, name, None), getattr(own, name, None)
            return next((value for value in values if value is not None), None)

        mask = options.get("attention_mask")
        return (
            len(input_ids) == 1
            and (mask is None or bool(mask.all()))
            and all(setting(name) in (None, 1) for name in ("num_beams", "num_return_sequences"))
            and setting("use_cache") is not False
            and not any(map(setting, _OTHER_MODES))
        )


def _common_length(first: Tensor, second: Tensor) -> int:
    length = min(len(first), len(second))
    return int((first[:length] == second[:length]).cumprod(0).sum())
