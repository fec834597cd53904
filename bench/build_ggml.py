"""Downloads and builds ggml, a peer of the CPU benchmarks."""

from absl import flags

from moekit import _cli
from moekit.bench.harness import options
from moekit.bench.peers import ggml_build

_TARGET = flags.DEFINE_enum(
    "target",
    "native",
    list(ggml_build.TARGETS),
    "Instructions that ggml may use: all of this CPU's, or no more than AVX2.",
)


def main(argv: list[str]) -> None:
    options.refuse_arguments(argv)
    print(f"ggml is built in {ggml_build.build(_TARGET.value)}")


if __name__ == "__main__":
    _cli.run(main)
