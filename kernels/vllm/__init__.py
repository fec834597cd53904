"""A vLLM plug-in: `vllm serve MODEL --quantization moekit` runs the experts on `CpuExperts`."""


def register() -> None:
    """vLLM calls this through its entry point, in each of its processes."""
    from moekit.kernels.vllm import _method  # noqa: F401
