"""A repository that says what this machine has, and holds its Arm cross-compiler."""

_CROSS_TOOLCHAIN = """
load("@bazel_tools//tools/cpp:unix_cc_toolchain_config.bzl", "cc_toolchain_config")

filegroup(name = "version", srcs = ["version.txt"])

cc_toolchain_config(
    name = "aarch64_config",
    abi_libc_version = "local",
    abi_version = "local",
    compiler = "gcc",
    cpu = "aarch64",
    cxx_builtin_include_directories = {includes},
    host_system_name = "local",
    link_libs = ["-lstdc++", "-lm"],
    opt_compile_flags = ["-O2", "-DNDEBUG"],
    target_libc = "local",
    target_system_name = "aarch64-linux-gnu",
    tool_paths = {tools},
    toolchain_identifier = "aarch64",
    unfiltered_compile_flags = ["-fno-canonical-system-headers"],
)

cc_toolchain(
    name = "aarch64_cc",
    all_files = ":version",
    ar_files = ":version",
    compiler_files = ":version",
    dwp_files = ":version",
    linker_files = ":version",
    objcopy_files = ":version",
    strip_files = ":version",
    toolchain_config = ":aarch64_config",
)

toolchain(
    name = "aarch64_toolchain",
    target_compatible_with = ["@platforms//cpu:aarch64"],
    toolchain = ":aarch64_cc",
    toolchain_type = "@bazel_tools//tools/cpp:toolchain_type",
)
"""

def _program(ctx, name):
    # Watching the usual place lets a running Bazel notice a package that is installed later.
    ctx.watch("/usr/bin/" + name)
    found = ctx.which(name)
    return str(found) if found else None

def _hardware(ctx):
    cpu_flags = ctx.execute(["grep", "-m1", "^flags", "/proc/cpuinfo"]).stdout.strip().split(" ")
    present = {
        "amx": "amx_int8" in cpu_flags,
        "gpu": ctx.path("/dev/nvidiactl").exists or ctx.path("/dev/dxg").exists,
        # Locally such tests still run on one core, only more slowly.
        "multicore": True,
    }
    return [need for need in present if present[need]]

def _cross_toolchain(ctx, compiler):
    prefix = compiler.removesuffix("g++")
    search = ctx.execute([compiler, "-E", "-v", "-xc++", "/dev/null"], environment = {"LC_ALL": "C"})
    listed = search.stderr.partition("<...> search starts here:")[2].partition("End of search")[0]
    includes = [str(ctx.path(line.strip()).realpath) for line in listed.strip().splitlines()]
    tools = ["ar", "cpp", "gcc", "gcov", "ld", "llvm-cov", "nm", "objcopy", "objdump", "strip"]
    ctx.file("version.txt", ctx.execute([compiler, "--version"]).stdout)
    return _CROSS_TOOLCHAIN.format(includes = includes, tools = {tool: prefix + tool for tool in tools})

def _aarch64_root(ctx, compiler):
    loader = ctx.execute([compiler, "-print-file-name=ld-linux-aarch64.so.1"]).stdout.strip()
    return str(ctx.path(loader).dirname.dirname)

def _host_repository_impl(ctx):
    commands = {}
    build = ""
    if ctx.os.arch in ("amd64", "x86_64"):
        qemu_x86_64, qemu_aarch64 = _program(ctx, "qemu-x86_64"), _program(ctx, "qemu-aarch64")
        compiler = _program(ctx, "aarch64-linux-gnu-g++")
        if qemu_x86_64:
            commands["qemu_x86_64"] = [qemu_x86_64]
        if qemu_aarch64 and compiler:
            commands["qemu_aarch64"] = [qemu_aarch64, "-L", _aarch64_root(ctx, compiler)]
            build = _cross_toolchain(ctx, compiler)
    found = {"HARDWARE": _hardware(ctx), "QEMU": commands, "TOOLS": commands.keys()}
    ctx.file("found.bzl", "".join(["%s = %r\n" % item for item in found.items()]))
    ctx.file("BUILD.bazel", build)

host_repository = repository_rule(
    implementation = _host_repository_impl,
    environ = ["PATH"],
    local = True,
)
