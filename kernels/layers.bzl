"""The layers of kernels/, and the macro for a layer's BUILD file."""

load("//tools:defs.bzl", "moekit_cuda", "moekit_library", "moekit_native")

# Each package, and those that its Python imports. A package may use only those before it.
LAYERS = {
    "base": [],
    "formats": [],
    "cpu_matmul": ["base", "formats"],
    "cpu_attention": ["base", "formats"],
    "cpu_moe": ["cpu_matmul"],
    "gpu_moe": ["base", "formats"],
    "gpu_experts": ["cpu_moe", "gpu_moe"],
    "sparse_kv": ["base", "formats"],
    "collectives": ["cpu_moe", "gpu_moe"],
    "checkpoints": ["cpu_moe", "gpu_experts"],
    "decoder": ["cpu_attention", "cpu_moe"],
    "gpu_decoder": ["decoder"],
    "models": ["checkpoints", "decoder", "formats", "gpu_decoder", "gpu_experts", "gpu_moe"],
    "vllm": ["cpu_moe"],
}

# buildifier: disable=unnamed-macro
def kernel_package(cpu = None, cuda = None):
    """Defines the library of the folder's name, and its native targets. Call it first.

    Args:
      cpu: the `NATIVE` dictionary of the package's sources.bzl.
      cuda: its `CUDA` dictionary.
    """
    name = native.package_name().removeprefix("kernels/")
    later = LAYERS.keys()[LAYERS.keys().index(name):]

    # Not golden/: a reference shares no code with its kernel.
    users = ["kernels/" + layer for layer in later] + ["bench", "tests", "tools"]
    native.package(default_visibility = ["//kernels:__pkg__"] + ["//%s:__subpackages__" % user for user in users])  # buildifier: disable=native-package
    data = native.glob(["*.def"], allow_empty = True) + (["//kernels:extension"] if name == "base" else [])
    if cpu:
        moekit_native(spec = cpu)
    if cuda:
        moekit_cuda(spec = cuda)
        data.append(":cuda")
    deps = ["//kernels/" + layer for layer in LAYERS[name]] + ["//:files"]
    moekit_library(name = name, srcs = native.glob(["**/*.py"]), data = data, deps = deps)
