"""The CUDA library, and its two back ends: "hopper" and "decode"."""
