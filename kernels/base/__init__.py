"""What every op is built on: the CPU runtime, the CUDA runtime and the torch glue."""
