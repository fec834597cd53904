"""The fused attention for Hopper GPUs, in CUDA."""
