"""The parts of the CPU expert layer benchmark."""
