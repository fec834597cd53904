"""The native module's sources, read by Bazel and by setup.py."""

NATIVE = {
    "binding": ["binding.cc"],
    "srcs": [
        "codec.cc",
        "codec_portable.cc",
    ],
    # The goldens round each product before it is added.
    "copts": ["-O3", "-ffp-contract=off"],
    "isa_srcs": {
        "x86_64": {
            "codec_avx2.cc": ["-mavx2", "-mfma", "-mf16c"],
            "codec_avx512.cc": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
        },
    },
    "deps": ["//kernels/formats:core"],
}
