"""The macros that BUILD files use. docs/building.md has examples."""

load(":cuda.bzl", _moekit_cuda = "moekit_cuda")
load(":flags.bzl", "COPTS")
load(":native.bzl", _moekit_native = "moekit_native")

moekit_cuda = _moekit_cuda
moekit_native = _moekit_native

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

def moekit_pytest(name, srcs, deps = [], data = [], args = [], size = "medium", **kwargs):
    """Runs pytest on several files in one process, which imports torch once.

    Args:
      name: the test target.
      srcs: `test_*.py` or `*_test.py` files, and any helpers and conftest.py beside them.
      deps: the libraries under test.
      data: files the tests read.
      args: more arguments for pytest.
      size: Bazel's test size.
      **kwargs: `tags`, `env`, `timeout` and the other attributes of py_test.
    """
    tests = [
        "$(rootpath %s)" % src
        for src in srcs
        if src.rpartition("/")[2].startswith("test_") or src.endswith("_test.py")
    ]
    if not tests:
        fail("%s: srcs has no test_*.py or *_test.py file" % name)
    native.py_test(
        name = name,
        srcs = srcs + ["//tests:pytest_main.py"],
        main = "//tests:pytest_main.py",
        args = tests + args,
        data = data,
        deps = _with(deps, ["//tests:support"]),
        size = size,
        **kwargs
    )

def moekit_cc_test(name, copts = [], size = "medium", **kwargs):
    """A cc_test with the project's flags. The tags `noasan` and `notsan` leave a sanitizer out."""
    native.cc_test(name = name, copts = COPTS + copts, size = size, **kwargs)
