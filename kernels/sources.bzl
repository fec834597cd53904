"""The one extension. It links each of these packages, with its binding. Plain literals only."""

NATIVE = {
    "module": "_native",
    "binding": ["module.cc"],
    "deps": [
        "//kernels/base:core",
        "//kernels/collectives:core",
        "//kernels/cpu_attention:core",
        "//kernels/cpu_matmul:core",
        "//kernels/cpu_moe:core",
        "//kernels/decoder:core",
        "//kernels/sparse_kv:core",
    ],
}
