"""The CUDA library's sources, for Bazel and for pip."""

CUDA = {
    "library": "libgpu_experts",
    "srcs": [
        "cuda/decode.cu",
        "cuda/hopper_fp8.cu",
        "cuda/hopper_packed.cu",
        "cuda/hopper_rows.cu",
        "cuda/tiled.cu",
        "cuda/tokens.cu",
    ],
    "deps": [
        "//kernels/base:cuda_headers",
        "//kernels/formats:headers",
        "//kernels/gpu_moe:cuda_headers",
    ],
    # sm_86 runs sm_80's machine code, and every sm_90 GPU runs sm_90a's.
    "archs": ["sm_80", "sm_89", "sm_90a", "sm_120", "compute_89"],
    # Each pass sees some constants of the others as unused.
    "copts": ["-diag-suppress=177"],
}
