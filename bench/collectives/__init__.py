"""The modes of `moekit bench all_reduce`."""
