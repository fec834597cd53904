"""The layers of kernels/. A package may use only those before it."""

LAYERS = [
    "base",
    "formats",
    "cpu_matmul",
    "cpu_moe",
    "gpu_moe",
    "sparse_kv",
    "collectives",
    "checkpoints",
    "models",
]

def later_layers():
    """The visibility of the calling package. Not golden/: a reference shares no code with its kernel."""
    later = LAYERS[LAYERS.index(native.package_name().split("/")[1]):]
    users = ["kernels/" + layer for layer in later] + ["bench", "tests", "tools"]
    return ["//kernels:__pkg__"] + ["//%s:__subpackages__" % user for user in users]
