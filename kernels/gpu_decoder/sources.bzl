"""The CUDA library's sources, for Bazel and for pip."""

CUDA = {
    "library": "libgpu_decoder",
    "srcs": [
        "cuda/attention.cu",
        "cuda/linear.cu",
        "cuda/rows.cu",
    ],
    "deps": ["//kernels/base:cuda_headers", "//kernels/formats:headers"],
}
