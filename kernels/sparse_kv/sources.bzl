"""The package's native code. Plain literals only: pip's build reads this file too."""

NATIVE = {
    "binding": ["binding.cc"],
    "srcs": ["gather.cc"],
    "deps": ["//kernels/base:core"],
}

CUDA = {
    "library": "libhopper_attention",
    "srcs": ["hopper/launch.cu"],
    "deps": ["//kernels/base:cuda_headers", "//kernels/formats:headers"],
    "archs": ["sm_90a"],
}
