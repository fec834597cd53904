"""The package's native code. Plain literals only: pip's build reads this file too."""

NATIVE = {
    "binding": ["binding.cc"],
    "srcs": ["gather.cc"],
    "deps": ["//kernels/base:core"],
}

CUDA = {
    "library": "libhopper_attention",
    "srcs": ["hopper/launch.cu"],
    "hdrs": [
        "hopper/attention.cuh",
        "hopper/layout.cuh",
        "hopper/loading.cuh",
        "hopper/merging.cuh",
        "hopper/narrow.cuh",
        "hopper/ptx.cuh",
        "hopper/softmax.cuh",
        "hopper/wide.cuh",
        "selection.h",
        "//kernels:hopper.cuh",
    ],
    "archs": ["sm_90a"],
}
