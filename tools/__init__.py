"""The `moekit` command and its tools."""

import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moekit.tools.verify.api import verify

__all__ = ["verify"]


class _Tools(types.ModuleType):
    """`verify` names both a function and the package that holds it. The function wins."""

    @property
    def verify(self) -> Any:
        return importlib.import_module("moekit.tools.verify.api").verify

    @verify.setter
    def verify(self, _: Any) -> None:
        """Importing the package assigns it here."""


sys.modules[__name__].__class__ = _Tools
