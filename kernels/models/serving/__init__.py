"""What `moekit chat` and `moekit serve` run. docs/serving.md describes both."""

from moekit.kernels.models.serving._prefix_cache import PrefixCache
from moekit.kernels.models.serving._source import Source, room_to_answer, sampling
from moekit.kernels.models.serving._transformers import serve

__all__ = ["PrefixCache", "Source", "room_to_answer", "sampling", "serve"]
