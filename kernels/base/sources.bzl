"""What Bazel and pip both compile. Plain literals only."""

NATIVE = {
    "binding": ["cpu/binding.cc"],
    "srcs": ["cpu/isa.cc", "cpu/pages.cc", "cpu/pool.cc", "cpu/torch_threads.cc"],
}
