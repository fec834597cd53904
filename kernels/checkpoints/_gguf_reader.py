"""The only code that relies on the gguf package's internals. test_gguf_reader.py watches them."""

from pathlib import Path
from typing import Any

import gguf

from moekit.kernels.checkpoints._stored import tensor_error


class Reader(gguf.GGUFReader):
    """Builds the tensors one at a time, because the library's errors do not name the bad one."""

    def _build_tensors(self, start: int, fields: list[Any]) -> None:
        tensors = []
        for field in fields:
            path, type_id = Path(str(self.data.filename)), int(field.parts[4][0])
            if type_id not in set(gguf.GGMLQuantizationType):
                raise tensor_error(path, field.name, f"has the unknown type {type_id}")
            try:
                super()._build_tensors(start, [field])
            except ValueError:
                problem = "is cut off or misshapen: the file is truncated or damaged"
                raise tensor_error(path, field.name, problem) from None
            tensors += self.tensors
        self.tensors: list[Any] = tensors
