"""What a test may need. Each name is a constraint in this package, and a tag that asks for it."""

HARDWARE_NEEDS = ["amx", "gpu", "multicore"]

# qemu_aarch64 includes the cross-compiler.
TOOL_NEEDS = ["qemu_aarch64", "qemu_x86_64"]

def with_needs(attributes):
    """Returns a test's attributes with the constraints that its tags imply.

    Args:
      attributes: the keyword arguments of a test rule.

    Returns:
      A new dictionary of them.
    """
    tags = list(attributes.get("tags", []))
    needs = [need for need in HARDWARE_NEEDS + TOOL_NEEDS if need in tags]
    if "distributed" in tags and "multicore" not in needs:
        needs.append("multicore")
    if "multicore" in needs and not [tag for tag in tags if tag.startswith("cpu:")]:
        tags.append("cpu:2")
    if "bench_smoke" in tags:
        # The first makes Bazel run it every time; the second keeps it out of shared caches.
        tags += [tag for tag in ["external", "no-cache"] if tag not in tags]
    constraints = ["//tools/platforms:" + need for need in needs]
    return attributes | {
        "exec_compatible_with": attributes.get("exec_compatible_with", []) + constraints,
        "tags": tags,
        "target_compatible_with": attributes.get("target_compatible_with", []) + constraints,
    }
