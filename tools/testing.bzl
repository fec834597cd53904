"""Test macros, and the suites that collect their targets by tag."""

load("@moekit_host//:found.bzl", "QEMU")
load("//tools/platforms:needs.bzl", "with_needs")
load(":native.bzl", "cc_options")

# Each suite's filter on tags.
SUITES = {
    "bench_smoke": ["bench_smoke"],
    "cpu": ["-bench_smoke", "-distributed", "-gpu", "-sanitizer"],
    "distributed": ["distributed"],
    "gpu": ["gpu"],
    "sanitizers": ["sanitizer"],
}

# What a download from Hugging Face may need of the user's environment.
_DOWNLOAD_VARIABLES = [
    "CURL_CA_BUNDLE",
    "HF_ENDPOINT",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_DISABLE_XET",
    "HF_HUB_DOWNLOAD_TIMEOUT",
    "HF_HUB_ETAG_TIMEOUT",
    "HF_HUB_OFFLINE",
    "HF_TOKEN",
    "HOME",
    "HTTPS_PROXY",
    "NO_PROXY",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "XDG_CACHE_HOME",
    "https_proxy",
    "no_proxy",
]

# buildifier: disable=unnamed-macro
def package_suites():
    """Defines `:all_SUITE` for each suite: its tests in this package and in those below.

    Every test macro calls this, so a new test joins its suite by its tags alone.
    """
    if native.existing_rule("all_cpu"):
        return
    below = native.subpackages(include = ["**"], allow_empty = True)
    for suite, tags in SUITES.items():
        # With no `tests`, a suite takes all of its package's tests that match the tags.
        native.test_suite(name = "own_" + suite, tags = tags)
        native.test_suite(
            name = "all_" + suite,
            tests = ["own_" + suite] + ["//%s/%s:all_%s" % (native.package_name(), p, suite) for p in below],
            visibility = ["//tests:__subpackages__"],
        )

def moekit_pytest(name, srcs, deps = [], args = [], size = "medium", tags = [], **kwargs):
    """Runs pytest on several files in one process, which imports torch once.

    Args:
      name: the test target.
      srcs: `test_*.py` or `*_test.py` files, and any helpers and conftest.py beside them.
      deps: the libraries under test.
      args: more arguments for pytest.
      size: Bazel's test size.
      tags: see docs/building.md. "real_model" adds `:NAME.real_model` for the tests so marked.
      **kwargs: `data`, `env`, `timeout` and the other attributes of py_test.
    """
    tests = [
        "$(rootpath %s)" % src
        for src in srcs
        if src.rpartition("/")[2].startswith("test_") or src.endswith("_test.py")
    ]
    if not tests:
        fail("%s: srcs has no test_*.py or *_test.py file" % name)
    attributes = with_needs(kwargs | {
        "args": tests + args,
        "deps": deps + ([] if "//tests:support" in deps else ["//tests:support"]),
        "main": "//tests:pytest_main.py",
        "size": size,
        "srcs": srcs + ["//tests:pytest_main.py"],
        "tags": [tag for tag in tags if tag != "real_model"],
    })
    native.py_test(name = name, **attributes)
    if "real_model" in tags:
        native.py_test(name = name + ".real_model", **(attributes | {
            "args": attributes["args"] + ["-m", "real_model"],
            "env_inherit": _DOWNLOAD_VARIABLES,
            "size": "enormous",
            # "local" is no sandbox and no remote worker: the download's cache is the user's.
            "tags": ["real_model", "manual", "local", "requires-network", "cpu:2"],
            "timeout": "eternal",
            "visibility": ["//tests:__pkg__"],
        }))
    package_suites()

def _variant_transition_impl(settings, attr):
    return {
        "//command_line_option:platforms": attr.platform or settings["//command_line_option:platforms"],
        "//tools:sanitizer": attr.sanitizer,
    }

_variant_transition = transition(
    implementation = _variant_transition_impl,
    inputs = ["//command_line_option:platforms"],
    outputs = ["//command_line_option:platforms", "//tools:sanitizer"],
)

def _variant_test_impl(ctx):
    binary = ctx.executable.binary
    script = ctx.actions.declare_file(ctx.label.name + ".sh")
    command = " ".join(["'%s'" % word for word in ctx.attr.runner + [binary.short_path]])
    ctx.actions.write(script, '#!/bin/sh\nexec %s "$@"\n' % command, is_executable = True)
    return [
        DefaultInfo(executable = script, runfiles = ctx.runfiles([binary] + ctx.files.data)),
        RunEnvironmentInfo(environment = ctx.attr.env),
    ]

_variant_test = rule(
    doc = "Runs a C++ test, rebuilt for a sanitizer or another CPU. Its data is built only once.",
    implementation = _variant_test_impl,
    attrs = {
        "binary": attr.label(cfg = _variant_transition, executable = True, mandatory = True),
        "data": attr.label_list(allow_files = True),
        "env": attr.string_dict(),
        "platform": attr.string(),
        "runner": attr.string_list(),
        "sanitizer": attr.string(default = "none"),
    },
    test = True,
)

_SANITIZER_ENV = {
    "TSAN_OPTIONS": "halt_on_error=1:die_after_fork=0:allocator_may_return_null=1",
    "ASAN_OPTIONS": "allocator_may_return_null=1",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}

def moekit_cc_test(name, srcs = [], deps = [], copts = [], linkopts = [], qemu = {}, **kwargs):
    """A cc_test with the project's flags, and `:NAME.asan` and `:NAME.tsan` under sanitizers.

    Args:
      name: the test target.
      srcs: its sources.
      deps: its libraries.
      copts: more compiler flags.
      linkopts: more linker flags.
      qemu: `{"ARCH CPU": [ARGUMENT, ...]}`. Each adds `:NAME.ARCH_CPU`, run by `qemu-ARCH -cpu CPU`.
      **kwargs: `data`, `args`, `env`, `size` and `tags`. The tags `noasan` and `notsan` leave a
        sanitizer out.
    """
    tags = kwargs.get("tags", [])
    common = {"size": "medium"} | kwargs | {"env": _SANITIZER_ENV | kwargs.get("env", {})}

    # Apart from the test, so that rebuilding it in a variant does not rebuild the data.
    native.cc_library(
        name = name + ".lib",
        testonly = True,
        srcs = srcs,
        deps = deps,
        alwayslink = True,
        linkstatic = True,
        target_compatible_with = kwargs.get("target_compatible_with", []),
        **cc_options(copts, linkopts)
    )
    native.cc_binary(name = name + ".bin", testonly = True, tags = ["manual"], deps = [name + ".lib"])
    native.cc_test(name = name, deps = [name + ".lib"], **with_needs(common))

    def variant(suffix, **attributes):
        _variant_test(name = name + "." + suffix, binary = name + ".bin", **with_needs(common | attributes))

    for sanitizer in ["asan", "tsan"]:
        if "no" + sanitizer not in tags:
            variant(sanitizer, sanitizer = sanitizer, tags = tags + ["sanitizer"])
    for machine, args in qemu.items():
        arch, cpu = machine.split(" ")
        variant(
            "%s_%s" % (arch, cpu.lower()),
            args = args,
            env = common["env"] | {"QEMU_CPU": cpu},  # The same as -cpu, and the test can read it.
            platform = "//tools/platforms:linux_aarch64" if arch == "aarch64" else "",
            runner = QEMU.get("qemu_" + arch, []),
            tags = tags + ["qemu_" + arch],
        )
    package_suites()
