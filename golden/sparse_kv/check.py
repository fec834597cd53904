"""Compares a folder of a device's output files with a case."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from moekit.golden import store
from moekit.golden.arrays import Array
from moekit.golden.compare import EXACT, compare
from moekit.golden.sparse_kv.cases import INPUTS, OUTPUTS, PARAMETERS, arguments
from moekit.golden.sparse_kv.reference import locate, slot_blocks


def check_folder(files: Mapping[str, Array], folder: Path) -> dict[str, str | None]:
    """Returns the first fault of each output file, or None. A missing file is an OSError.

    Raises ValueError if the folder holds inputs that are not the case's.
    """
    for name in ("input_param", *INPUTS):
        if (folder / f"{name}.bin").exists() and _fault(files, folder, name):
            raise ValueError(
                f"{folder / name}.bin is not this case's input: pass the --seed and --set that "
                "made it"
            )
    return {f"{name}.bin": _fault(files, folder, name) for name in OUTPUTS}


def _fault(files: Mapping[str, Array], folder: Path, name: str) -> str | None:
    expected = files[name]
    try:
        actual = store.read_tensor(folder / f"{name}.bin", expected.dtype, expected.shape)
    except ValueError as error:
        return str(error)
    result = compare(actual, expected, EXACT)
    if result.ok or result.worst_index is None or name not in OUTPUTS:
        return result.problem
    first, second = result.worst_index
    is_rows = name != "kv_slc_actual_seqs"
    place = _place(files, first, second) if is_rows else f"sequence {first}, query {second}"
    return f"{place}: got {result.actual_value}, expected {result.reference_value}"


def _place(files: Mapping[str, Array], flat_row: int, column: int) -> str:
    """Names an element of `k` or `v`, and where it should have come from."""
    sizes = dict(zip(PARAMETERS, map(int, files["input_param"]), strict=True))
    axes = [sizes[name] for name in ("batch", "queries", "kv_heads", "slots", "block_len")]
    sequence, query, head, slot, row = map(int, np.unravel_index(flat_row, axes))
    (topk, num_blocks, latent, _, table, seq_lens), _ = arguments(files)
    page_size, block_len = sizes["page_size"], sizes["block_len"]
    blocks = slot_blocks(topk, num_blocks, front=sizes["front"], near=sizes["near"])
    located = locate(
        blocks, table, seq_lens,
        pages=len(latent) // page_size, page_size=page_size, block_len=block_len,
    )  # fmt: skip
    token, cache_row = (array[sequence, query, slot * block_len + row] for array in located)
    source = f"block {blocks[sequence, query, slot]}, token {token}, cache row {cache_row}"
    return (
        f"sequence {sequence}, query {query}, head {head}, slot {slot}, row {row}, "
        f"column {column} ({'a hole' if token < 0 else source})"
    )
