"""The macros for the BUILD files of an op and of its family."""

load("//tools:defs.bzl", "moekit_binary", "moekit_library")

def golden_library(name, deps = []):
    """Sets the package's visibility and defines its library. Call it first."""
    native.package(default_visibility = ["//golden:users"])  # buildifier: disable=native-package
    moekit_library(name = name, srcs = native.glob(["*.py"]), deps = deps + ["//golden"])

def golden_family(name, cases, deps = []):
    """Defines the family's library, a genrule `:CASE` for each case, and `:cases` for them all.

    A case's files are `golden/FAMILY/data/CASE/{manifest.json,STEM.bin}` in a test's runfiles.

    Args:
      name: the family, which is the package's folder.
      cases: each case's name and the stems of its .bin files.
      deps: other families that this one imports.
    """
    golden_library(name, deps)

    # A generator that holds this family alone, so that editing another rebuilds nothing here.
    moekit_binary(
        name = "generator",
        srcs = ["//golden:generate.py"],
        main = "//golden:generate.py",
        visibility = ["//visibility:private"],
        deps = [name],
    )
    for case, stems in cases.items():
        files = ["manifest.json"] + [stem + ".bin" for stem in stems]
        native.genrule(
            name = case,
            outs = ["data/%s/%s" % (case, file) for file in files],
            cmd = "$(execpath :generator) %s %s --output_dir=$(RULEDIR)/data >/dev/null" % (name, case),
            message = "Writing golden case",
            tools = [":generator"],
        )
    native.filegroup(name = "cases", srcs = cases.keys())
