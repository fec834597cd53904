"""Python prefers the extension of this name, so it reads this file only if none was built."""

import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    # module.cc defines the extension's names.
    def __getattr__(name: str) -> Any: ...


raise ModuleNotFoundError(
    f"the moekit in {os.path.dirname(os.path.dirname(__file__))} has no extension built for Python "
    f"{sys.version_info.major}.{sys.version_info.minor}. If that is a checkout which hides an "
    "installed moekit, start Python in another folder. Otherwise build it with `pip install -e .`",
    name=__name__,
)
