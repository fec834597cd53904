"""A package's C++ library and its Python extension."""

load(":flags.bzl", "COPTS", "LINKOPTS")

_KEYS = ["module", "binding", "srcs", "copts", "isa_srcs", "deps", "linkopts"]

_CHECKED = ["-O1", "-g1", "-UNDEBUG", "-U_FORTIFY_SOURCE", "-fno-omit-frame-pointer"]
_ASAN = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_TSAN = ["-fsanitize=thread"]

sanitizer_flag = rule(implementation = lambda _: [], build_setting = config.string(flag = True))

def _by_sanitizer(asan, tsan):
    return select({"//tools:asan": asan, "//tools:tsan": tsan, "//conditions:default": []})

def cc_options(copts = [], linkopts = []):
    """The `copts` and `linkopts` of a C++ target. A sanitizer's come last, to override any -O3."""
    return {
        "copts": COPTS + copts + _by_sanitizer(_CHECKED + _ASAN, _CHECKED + _TSAN),
        "linkopts": linkopts + _by_sanitizer(_ASAN, _TSAN),
    }

def moekit_cc_library(name, copts = [], linkopts = [], **kwargs):
    """A static cc_library with the project's flags, which sanitizers instrument."""
    native.cc_library(name = name, linkstatic = True, **(kwargs | cc_options(copts, linkopts)))

def _isa_libraries(spec, prefix, last_copts):
    """Defines a library for each ISA file, because copts apply to a whole target."""
    by_cpu = {"//conditions:default": []}
    for cpu, sources in spec.get("isa_srcs", {}).items():
        names = []
        for source, isa_copts in sources.items():
            names.append("%s%s_%s" % (prefix, cpu, source.replace("/", "_").replace(".", "_")))
            moekit_cc_library(
                name = names[-1],
                srcs = [source],
                copts = spec.get("copts", []) + isa_copts + last_copts,
                tags = ["manual"],
                visibility = ["//visibility:private"],
                deps = [":headers"],
                alwayslink = True,
            )
        by_cpu["@platforms//cpu:" + cpu] = names
    return select(by_cpu)

# buildifier: disable=unnamed-macro
def moekit_native(spec):
    """Defines `:headers`, `:core` (the C++ without Python), `:binding` and `:extension` (`<module>.so`).

    `:unoptimized_isa` holds the ISA files' archives, for the test of their symbols.

    Args:
      spec: the `NATIVE` dictionary of the package's sources.bzl.
    """
    for key in spec:
        if key not in _KEYS:
            fail("NATIVE has an unknown key %r; the keys are %s" % (key, ", ".join(_KEYS)))
    copts = spec.get("copts", [])
    deps = spec.get("deps", [])
    hdrs = native.glob(["**/*.def", "**/*.h"], allow_empty = True)
    native.cc_library(
        name = "headers",
        hdrs = hdrs,
        deps = [dep.rpartition(":")[0] + ":headers" for dep in deps],
    )

    native.filegroup(
        name = "unoptimized_isa",
        testonly = True,
        srcs = _isa_libraries(spec, "unoptimized_", ["-O0", "-U_FORTIFY_SOURCE"]),
    )

    # alwayslink, because the core and the ISA files may refer to each other.
    moekit_cc_library(
        name = "core",
        srcs = spec.get("srcs", []),
        hdrs = hdrs,
        copts = copts,
        linkopts = LINKOPTS + spec.get("linkopts", []),
        deps = deps + _isa_libraries(spec, "", []),
        alwayslink = True,
    )
    moekit_cc_library(
        name = "binding",
        srcs = spec.get("binding", []),
        deps = [":core", "@moekit_python//:pybind11"],
        alwayslink = True,
    )
    if "module" in spec:
        native.cc_binary(
            name = spec["module"] + ".so",
            linkshared = True,
            deps = [":binding"] + [dep.rpartition(":")[0] + ":binding" for dep in deps],
            **cc_options(copts)
        )
        native.alias(name = "extension", actual = spec["module"] + ".so")
