"""The benchmark of the GPU expert layer."""

from moekit.bench import lazy_main

__getattr__ = lazy_main(__name__)
