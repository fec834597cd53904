"""Another name for `moekit.golden.cpu_moe`. Sharing `__path__` shares the submodules too."""

from moekit.golden.cpu_moe import *  # noqa: F403
from moekit.golden.cpu_moe import __all__, __path__, cases, reference, tolerances  # noqa: F401
