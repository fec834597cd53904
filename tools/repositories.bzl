"""Repositories made from what is on this machine: the venv, nvcc, and stand-ins for rule sets."""

load("//tools/platforms:host.bzl", "host_repository")
load(":flags.bzl", "NVCC_TRIAL", "OLDEST_NVCC")

def _execute(ctx, command, **kwargs):
    result = ctx.execute(command, **kwargs)
    if result.return_code:
        fail("%s failed:\n%s" % (command[0], result.stderr))
    return result.stdout.strip()

_DESCRIBE_PYTHON = """
import json, sys, sysconfig, pybind11
print(json.dumps({
    "version": sys.version,
    "site": sysconfig.get_path("purelib"),
    "python": sysconfig.get_path("include"),
    "pybind11": pybind11.get_include(),
}))
"""

_PYTHON_BUILD = """
load("@bazel_tools//tools/python:toolchain.bzl", "py_runtime_pair")

package(default_visibility = ["//visibility:public"])

exports_files(["installed.txt"])

py_runtime(
    name = "runtime",
    bootstrap_template = "@moekit//tools:python_bootstrap.sh",
    interpreter_path = "{python}",
    python_version = "PY3",
)

py_runtime_pair(
    name = "runtimes",
    py3_runtime = ":runtime",
)

toolchain(
    name = "toolchain",
    toolchain = ":runtimes",
    toolchain_type = "@bazel_tools//tools/python:toolchain_type",
)

cc_library(
    name = "pybind11",
    hdrs = glob(["python/**/*.h", "pybind11/**/*.h"]),
    includes = ["python", "pybind11"],
)
"""

def _python_repository_impl(ctx):
    ctx.watch(Label("//:requirements.txt"))
    venv = _execute(ctx, [ctx.path(Label("//tools:ensure_venv"))], timeout = 3600)
    python = venv + "/bin/python"
    found = json.decode(_execute(ctx, [python, "-I", "-c", _DESCRIBE_PYTHON]))
    if not ctx.path(found["python"] + "/Python.h").exists:
        fail("Python.h is not in %s: install Python's headers (python3-dev)" % found["python"])
    ctx.symlink(found["python"], "python")
    ctx.symlink(found["pybind11"], "pybind11")
    entries = [entry.basename for entry in ctx.path(found["site"]).readdir(watch = "yes")]
    installed = sorted([entry for entry in entries if entry.endswith(".dist-info")])
    ctx.file("installed.txt", "\n".join([found["version"]] + installed), executable = False)
    ctx.file("BUILD.bazel", _PYTHON_BUILD.format(python = python))

_python_repository = repository_rule(
    implementation = _python_repository_impl,
    environ = ["MOEKIT_VENV", "MOEKIT_PYTHON", "XDG_CACHE_HOME"],
    local = True,
)

def _find_nvcc(ctx):
    """Follows the same order as `find_nvcc` in _native_build.py."""
    named = ctx.os.environ.get("MOEKIT_NVCC")
    if named == "none":
        return None
    if named:
        nvcc = ctx.path(named) if named.startswith("/") else ctx.which(named)
        if not nvcc or not nvcc.exists:
            fail("MOEKIT_NVCC=%s does not exist" % named)
        return nvcc
    cuda_home = ctx.os.environ.get("CUDA_HOME")
    candidates = [
        ctx.path(cuda_home + "/bin/nvcc") if cuda_home else None,
        ctx.which("nvcc"),
        ctx.path("/usr/local/cuda/bin/nvcc"),
    ]
    for nvcc in candidates:
        if nvcc and nvcc.exists:
            return nvcc
    return None

def _release(banner):
    """Reads (12, 4) from "Cuda compilation tools, release 12.4, V12.4.131"."""
    numbers = banner.partition("release ")[2].partition(",")[0].split(".")
    return tuple([int(number) for number in numbers if number.isdigit()])

def _nvcc_obstacle(ctx, nvcc, release):
    """Asks the same as `nvcc_obstacle` in _native_build.py."""
    if len(release) < 2:
        return "does not report its version"
    if release < OLDEST_NVCC:
        return "is release %d.%d, and moekit needs %d.%d or later" % (release[:2] + OLDEST_NVCC)
    trial = ctx.execute([nvcc, "-ccbin=" + (ctx.os.environ.get("CC") or "gcc")] + NVCC_TRIAL)
    return "fails on an empty file: " + trial.stderr.strip() if trial.return_code else None

def _cuda_repository_impl(ctx):
    found = _find_nvcc(ctx)

    # nvcc looks for its toolkit beside the path it was called by, so links are resolved.
    nvcc = str(found.realpath) if found else None
    banner = ctx.execute([nvcc, "--version"]).stdout.strip() if nvcc else ""
    release = _release(banner)
    obstacle = _nvcc_obstacle(ctx, nvcc, release) if nvcc else None
    if obstacle:
        print("warning: the CUDA libraries are left out: %s %s" % (nvcc, obstacle))  # buildifier: disable=print
        nvcc = None
    ctx.file("nvcc.bzl", "NVCC = %r\nNVCC_RELEASE = %r\n" % (nvcc, release))
    ctx.file("version.txt", banner if nvcc else "")
    ctx.file("BUILD.bazel", 'exports_files(["version.txt"])\n')

_cuda_repository = repository_rule(
    implementation = _cuda_repository_impl,
    environ = ["MOEKIT_NVCC", "CUDA_HOME", "PATH", "CC"],
    local = True,
)

def _stand_in_repository_impl(ctx):
    ctx.file("BUILD.bazel")
    for path, rules in ctx.attr.files.items():
        ctx.file(path.rpartition("/")[0] + "/BUILD.bazel" if "/" in path else "BUILD.bazel")
        body = "native.{0}(**kwargs)" if ctx.attr.forward else "pass"
        template = "def {0}(**kwargs):\n    " + body + "\n"
        ctx.file(path, "\n".join([template.format(rule) for rule in rules]))

_stand_in_repository = repository_rule(
    doc = "Replaces a rule set that Bazel would download only to reach its own built-in rules.",
    implementation = _stand_in_repository_impl,
    attrs = {
        "files": attr.string_list_dict(doc = "The rules that each .bzl file defines."),
        "forward": attr.bool(default = True, doc = "Call the built-in rule, or do nothing."),
    },
)

# buildifier: disable=unnamed-macro
def moekit_repositories():
    """Declares every external repository of the workspace."""
    _python_repository(name = "moekit_python")
    _cuda_repository(name = "moekit_cuda")
    host_repository(name = "moekit_host")
    _stand_in_repository(name = "rules_cc", files = {"cc/defs.bzl": [
        "cc_binary",
        "cc_import",
        "cc_library",
        "cc_test",
        "cc_toolchain",
        "cc_toolchain_suite",
    ]})
    _stand_in_repository(name = "rules_python", files = {"python/defs.bzl": [
        "py_binary",
        "py_library",
        "py_runtime",
        "py_test",
    ]})
    _stand_in_repository(
        name = "bazel_skylib",
        files = {"bzl_library.bzl": ["bzl_library"]},
        forward = False,
    )
