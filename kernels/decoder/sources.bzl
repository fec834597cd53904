"""What Bazel and pip both compile. Plain literals only."""

NATIVE = {
    "binding": ["binding.cc"],
    "srcs": ["feed_forward.cc", "grouped_attention.cc", "latent_attention.cc", "rows.cc", "step.cc"],
    # Fused multiply-adds would give each CPU its own bits.
    "copts": ["-ffp-contract=off", "-fno-math-errno"],
    "deps": ["//kernels/cpu_attention:core", "//kernels/cpu_moe:core"],
}
