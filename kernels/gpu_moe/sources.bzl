"""The CUDA library's sources, for Bazel and for pip."""

CUDA = {
    "library": "libgpu_moe",
    "srcs": [
        "cuda/decode.cu",
        "cuda/dispatch.cu",
        "cuda/hopper_activation_grad.cu",
        "cuda/hopper_linear.cu",
        "cuda/hopper_passes.cu",
        "cuda/hopper_up.cu",
        "cuda/rows.cu",
    ],
    "deps": ["//kernels/base:cuda_headers", "//kernels/formats:headers"],
    # wgmma exists only in sm_90a, whose machine code every sm_90 GPU runs.
    "archs": ["sm_80", "sm_90a", "compute_90"],
    # The passes for other GPUs see the Hopper kernels' constants as unused.
    "copts": ["-diag-suppress=177"],
}
