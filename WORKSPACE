workspace(name = "moekit")

load("//tools:repositories.bzl", "moekit_repositories")

moekit_repositories()

register_toolchains(
    "@moekit_host//:all",
    "@moekit_python//:toolchain",
)
