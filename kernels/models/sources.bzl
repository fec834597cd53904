"""The native sources, for both Bazel and setup.py."""

NATIVE = {
    "module": "_native",
    "binding": ["binding.cc"],
    "srcs": ["linear.cc"],
    "hdrs": ["linear.h"],
    # Without fused multiply-add, every CPU and every tile gives the same bits.
    "copts": ["-O3", "-ffp-contract=off"],
    "deps": ["//kernels/cpu_moe:headers"],
}
