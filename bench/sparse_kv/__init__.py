"""The benchmark of the gather and the attention of selected KV blocks."""

from moekit.bench import lazy_main

__getattr__ = lazy_main(__name__)
