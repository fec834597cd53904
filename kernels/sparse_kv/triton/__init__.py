"""The portable GPU kernels. Each is imported on first use, so that the CPU needs no Triton."""
