"""The CUDA back ends. Importing them needs no nvcc."""
