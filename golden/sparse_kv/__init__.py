"""Selected KV blocks: the references, the cases, and the check of a device's output files."""

from moekit.golden.sparse_kv.cases import CASES, arguments, draw_inputs
from moekit.golden.sparse_kv.reference import (
    attention_tolerance,
    choose_blocks,
    select_kv,
    selected_attention,
)

__all__ = [
    "CASES",
    "arguments",
    "attention_tolerance",
    "choose_blocks",
    "draw_inputs",
    "select_kv",
    "selected_attention",
]
