"""Another name for `moekit.golden.collectives`. Sharing `__path__` shares the submodules too."""

from moekit.golden.collectives import *  # noqa: F403
from moekit.golden.collectives import __all__, __path__, cases, reference, tolerances  # noqa: F401
