"""The modes of the GPU layer benchmark."""
