"""The macros that BUILD files use. docs/building.md has examples."""

load(":cuda.bzl", _moekit_cuda = "moekit_cuda")
load(":native.bzl", _moekit_cc_library = "moekit_cc_library", _moekit_native = "moekit_native")
load(":testing.bzl", _moekit_cc_test = "moekit_cc_test", _moekit_pytest = "moekit_pytest")

moekit_cc_library = _moekit_cc_library
moekit_cc_test = _moekit_cc_test
moekit_cuda = _moekit_cuda
moekit_native = _moekit_native
moekit_pytest = _moekit_pytest

def _with(deps, required):
    return deps + [dep for dep in required if dep not in deps]

def moekit_library(name, deps = [], **kwargs):
    """A py_library, imported as `moekit.<folder>`. The venv's packages need no `deps`."""
    required = ["//:init"] + (["//kernels:init"] if native.package_name().startswith("kernels/") else [])
    native.py_library(name = name, deps = _with(deps, required), **kwargs)

def moekit_binary(name, srcs = None, deps = [], **kwargs):
    """A py_binary whose module, `<name>.py` unless `main` is given, calls `_cli.run(main)`."""
    native.py_binary(
        name = name,
        srcs = srcs or [kwargs.get("main", name + ".py")],
        deps = _with(deps, ["//:cli"]),
        **kwargs
    )

def moekit_folder_binary(name, **kwargs):
    """A binary behind an alias: one called `name` would collide with that folder in the runfiles."""
    moekit_binary(name = name + "_bin", **kwargs)
    native.alias(name = name, actual = name + "_bin")
