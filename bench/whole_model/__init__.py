"""The parts of the whole-model benchmark."""
