"""Real models on moekit. Importing this also registers `experts_implementation="moekit"`."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "loading models needs transformers 5.17 or later: pip install transformers",
        name="transformers",
    )

from moekit.kernels.models import _backend
from moekit.kernels.models._cache_size import cached_values
from moekit.kernels.models._estimate import Estimate, estimates, read_outline
from moekit.kernels.models._load import load_model
from moekit.kernels.models._outline import Outline
from moekit.kernels.models._pack import pack_model
from moekit.kernels.models._placement import count_routing
from moekit.kernels.models._tokenizer import load_tokenizer

__all__ = [
    "Estimate",
    "Outline",
    "cached_values",
    "count_routing",
    "estimates",
    "load_model",
    "load_tokenizer",
    "pack_model",
    "read_outline",
]

_backend.register()
