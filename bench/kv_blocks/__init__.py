"""The parts of `moekit bench sparse_kv`."""
