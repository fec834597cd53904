"""The benchmark of the CPU expert layer."""

from moekit.bench import lazy_main

__getattr__ = lazy_main(__name__)
