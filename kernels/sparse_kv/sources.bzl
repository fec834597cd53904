"""The package's native code. Plain literals only: pip's build reads this file too."""

NATIVE = {
    "binding": ["binding.cc"],
    "srcs": ["attention.cc", "gather.cc"],
    "deps": ["//kernels/cpu_attention:core"],
}

CUDA = {
    "library": "libhopper_attention",
    "srcs": ["hopper/launch.cu"],
    "deps": ["//kernels/base:cuda_headers", "//kernels/formats:headers"],
    "archs": ["sm_90a"],
}
