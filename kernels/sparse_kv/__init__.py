"""Selected blocks of a paged latent cache: choosing them, gathering them and attending to them."""

from moekit.kernels.sparse_kv._api import select_kv, selected_attention
from moekit.kernels.sparse_kv._choose import choose_blocks

__all__ = ["choose_blocks", "select_kv", "selected_attention"]
