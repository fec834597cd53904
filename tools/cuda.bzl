"""A shared library built by nvcc."""

load("@moekit_cuda//:nvcc.bzl", "NVCC", "NVCC_RELEASE")
load(":flags.bzl", "CUDA_ARCHS", "FIRST_NVCC_FOR_ARCH", "NVCC_COPTS", "NVCC_LINKOPTS")

_FIRST_NVCC_WITH_SEED = (12, 9)

def _gencode(arch):
    return "-gencode=arch=%s,code=%s" % (arch.replace("sm_", "compute_"), arch)

def _nvcc_library_impl(ctx):
    host_compiler = ctx.toolchains["@bazel_tools//tools/cpp:toolchain_type"].cc.compiler_executable
    archs = [arch for arch in ctx.attr.archs if NVCC_RELEASE >= FIRST_NVCC_FOR_ARCH.get(arch, (0, 0))]
    common = ["-ccbin=" + host_compiler] + [_gencode(arch) for arch in archs]
    headers = depset(
        ctx.files.hdrs,
        transitive = [dep[CcInfo].compilation_context.headers for dep in ctx.attr.deps],
    )

    def nvcc(mnemonic, output, inputs, arguments):
        ctx.actions.run(
            executable = NVCC,
            arguments = common + arguments + ["-o", output.path],
            inputs = depset([ctx.file._version], transitive = [inputs]),
            outputs = [output],
            mnemonic = mnemonic,
            progress_message = "Building %{output} with nvcc",
            use_default_shell_env = True,
        )

    objects = []
    for source in ctx.files.srcs:
        output = ctx.actions.declare_file("_objs/%s/%s.o" % (ctx.label.name, source.short_path))

        # Without a seed, nvcc names internal symbols at random and no two builds match.
        seed = ["--frandom-seed=" + source.short_path] if NVCC_RELEASE >= _FIRST_NVCC_WITH_SEED else []
        arguments = ["-I."] + seed + ["-c", source.path]
        inputs = depset([source], transitive = [headers])
        nvcc("NvccCompile", output, inputs, NVCC_COPTS + ctx.attr.copts + arguments)
        objects.append(output)
    library = ctx.actions.declare_file(ctx.attr.library + ".so")
    paths = [file.path for file in objects]
    nvcc("NvccLink", library, depset(objects), NVCC_LINKOPTS + paths + ctx.attr.linkopts)
    return DefaultInfo(files = depset([library]), runfiles = ctx.runfiles([library]))

_nvcc_library = rule(
    implementation = _nvcc_library_impl,
    attrs = {
        "archs": attr.string_list(default = CUDA_ARCHS),
        "copts": attr.string_list(),
        "deps": attr.label_list(providers = [CcInfo]),
        "hdrs": attr.label_list(allow_files = True),
        "library": attr.string(mandatory = True),
        "linkopts": attr.string_list(),
        "srcs": attr.label_list(allow_files = [".cu", ".cc"], allow_empty = False),
        "_version": attr.label(default = "@moekit_cuda//:version.txt", allow_single_file = True),
    },
    toolchains = ["@bazel_tools//tools/cpp:toolchain_type"],
)

def moekit_cuda(spec, name = "cuda"):
    """Builds `<library>.so` for ctypes. Where there is no nvcc, the target is empty.

    Args:
      spec: the `CUDA` dictionary of the package's sources.bzl. `hdrs` defaults to all its headers.
      name: the target, for the `data` of the package's Python library.
    """
    if NVCC:
        headers = native.glob(["**/*.cuh", "**/*.h"], allow_empty = True)
        _nvcc_library(name = name, **({"hdrs": headers} | spec))
    else:
        native.filegroup(name = name)
