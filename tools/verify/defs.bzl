"""The kernel_test macro."""

load("//tools:testing.bzl", "package_suites")
load("//tools/platforms:needs.bzl", "with_needs")

def kernel_test(name, reference, candidate, args = [], data = [], deps = [], size = "medium", **kwargs):
    """A test that passes if `moekit verify` finds the candidate right.

    Args:
      name: the test target.
      reference: the file that defines Model, get_inputs and get_init_inputs.
      candidate: the file that defines ModelNew.
      args: flags of `moekit verify`. Nothing is timed unless they include `--run_times`.
      data: other files that the two read.
      deps: the libraries that the two import.
      size: Bazel's test size.
      **kwargs: `tags`, `env` and the other attributes of py_test. The tag "gpu" asks for CUDA.
    """
    native.py_test(name = name, **with_needs(kwargs | {
        "args": [
            "--reference=$(rootpath %s)" % reference,
            "--candidate=$(rootpath %s)" % candidate,
            "--op_name=" + name,
            "--run_times=0",
        ] + (["--device=cuda"] if "gpu" in kwargs.get("tags", []) else []) + args,
        "data": depset([reference, candidate] + data).to_list(),
        "deps": deps + ["//tools/verify"],
        "main": "//tools/verify:__main__.py",
        "size": size,
        "srcs": ["//tools/verify:__main__.py"],
    }))
    package_suites()
