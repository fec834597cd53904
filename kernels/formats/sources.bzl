"""What Bazel and pip both compile. Plain literals only."""

NATIVE = {
    "srcs": ["codebook.cc", "unrotate.cc"],
    "copts": ["-ffp-contract=off", "-fno-math-errno"],
    "deps": ["//kernels/base:core"],
}
