"""The only code that relies on the gguf package's internals. test_gguf_reader.py watches them."""

import struct
from pathlib import Path
from typing import Any

import gguf

from moekit.kernels.checkpoints._stored import tensor_error


class Reader(gguf.GGUFReader):
    """Builds the tensors one at a time, because the library's errors do not name the bad one."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, Any, Any, Any]:
        """Steps over an array. The library takes seconds to make a view of each token."""
        if raw_type == gguf.GGUFValueType.ARRAY and self.byte_order == "I":
            data, end = self.data.data, orig_offs + 12
            try:
                item, count = struct.unpack_from("<IQ", data, orig_offs)
                if item == gguf.GGUFValueType.STRING:
                    for _ in range(count):
                        end += 8 + struct.unpack_from("<Q", data, end)[0]
                elif scalar := self.gguf_scalar_to_np.get(gguf.GGUFValueType(item)):
                    end += count * scalar().itemsize
                else:
                    return super()._get_field_parts(orig_offs, raw_type)
            except (struct.error, OverflowError):
                raise ValueError("an array of its metadata is cut off") from None
            return end - orig_offs, [], [], [gguf.GGUFValueType.ARRAY]
        return super()._get_field_parts(orig_offs, raw_type)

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
