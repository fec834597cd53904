"""The parts of `moekit bench model` and `moekit bench quality`."""
