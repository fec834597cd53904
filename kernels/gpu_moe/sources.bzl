"""The CUDA library's sources, for Bazel and for pip."""

CUDA = {
    "library": "libgpu_moe",
    "srcs": [
        "cuda/decode.cu",
        "cuda/dispatch.cu",
        "cuda/hopper_activation_grad.cu",
        "cuda/hopper_linear.cu",
        "cuda/hopper_up.cu",
        "cuda/rows.cu",
    ],
    "hdrs": [
        "cuda/activation.cuh",
        "cuda/common.cuh",
        "cuda/hopper_gemm.cuh",
        "cuda/hopper_load.cuh",
        "cuda/hopper_ptx.cuh",
        "cuda/hopper_store.cuh",
        "cuda/hopper_tiles.cuh",
        "cuda/tensor_map.cuh",
        "//kernels:hopper.cuh",
    ],
    # wgmma exists only in sm_90a, whose machine code every sm_90 GPU runs.
    "archs": ["sm_80", "sm_90a", "compute_90"],
    # The passes for other GPUs see the Hopper kernels' constants as unused.
    "copts": ["-diag-suppress=177"],
}
