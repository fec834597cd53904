"""The CUDA runtime: the loader in library.py, and the headers that kernels are built on."""
