"""The `moekit` command and its tools."""
