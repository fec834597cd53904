"""What Bazel and pip both compile. Plain literals only."""

NATIVE = {
    "binding": ["binding.cc"],
    "srcs": ["chunk.cc", "forward.cc", "plan.cc", "server.cc"],
    "deps": ["//kernels/cpu_matmul:core"],
}
