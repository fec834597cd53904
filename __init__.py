"""Fast Mixture-of-Experts kernels, their benchmarks, and the golden data that checks them."""

__version__ = "0.1.0"
