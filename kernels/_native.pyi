# module.cc defines these.
from typing import Any

def __getattr__(name: str) -> Any: ...
