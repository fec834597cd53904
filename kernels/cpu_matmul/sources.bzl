"""What Bazel and pip both compile. Plain literals only."""

NATIVE = {
    "binding": ["binding.cc"],
    "srcs": ["ceilings.cc", "feedback.cc", "isa/scalar.cc", "linear.cc", "matrix.cc", "registry.cc"],
    "deps": ["//kernels/formats:core"],
    # Fused multiply-adds would give each ISA its own bits.
    "copts": ["-O2", "-ffp-contract=off", "-fno-math-errno"],
    "isa_srcs": {
        "aarch64": {
            "isa/neon.cc": ["-march=armv8.2-a+dotprod"],
        },
        "x86_64": {
            "isa/amx.cc": ["-mavx512f", "-mavx512bw", "-mamx-tile", "-mamx-int8", "-mamx-bf16"],
            "isa/avx2.cc": ["-mavx2", "-mfma", "-mf16c"],
            "isa/avx512_bf16.cc": ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mavx512bf16"],
            "isa/avx512_vnni.cc": ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mavx512vnni"],
            "isa/avx_vnni.cc": ["-mavx2", "-mfma", "-mf16c", "-mavxvnni"],
        },
    },
}
