"""What Bazel and pip both compile. Plain literals only."""

NATIVE = {
    "binding": ["binding.cc"],
    "srcs": ["arena.cc", "attention.cc", "cache.cc", "isa/portable.cc", "schedule.cc"],
    "deps": ["//kernels/formats:core"],
    "copts": ["-O2", "-ffp-contract=fast"],
    "isa_srcs": {
        "aarch64": {
            "isa/neon.cc": [],
        },
        "x86_64": {
            "isa/avx2.cc": ["-mavx2", "-mfma", "-mf16c"],
            "isa/avx512.cc": ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma"],
        },
    },
}
