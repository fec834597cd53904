"""Files built for a newer CPU must hold nothing that an older one could end up running."""

import os

import pytest

from tests import support

# Built without optimisation, so that no inline function hides by being inlined.
LIBRARIES = os.environ.get("ISA_LIBRARIES", "").split()


def hazards(path):
    """Code that the linker may pick for other files too, and code that runs on loading."""
    listing = support.run("nm", "--defined-only", "--demangle", path)
    assert listing.returncode == 0, listing.stderr
    symbols = [line.split(" ", 2)[1:] for line in listing.stdout.splitlines() if " " in line]
    assert symbols
    return [name for kind, name in symbols if kind == "W" or name.startswith("_GLOBAL__sub_I")]


@pytest.mark.skipif("TEST_SRCDIR" not in os.environ, reason="Bazel builds the libraries")
def test_isa_files_share_no_code():
    assert LIBRARIES
    assert {library: found for library in LIBRARIES if (found := hazards(library))} == {}


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("static inline int twice(int x) { return 2 * x; } int f() { return twice(1); }", 0),
        ("inline int twice(int x) { return 2 * x; } int f() { return twice(1); }", 1),
        ("int f(); int table = f();", 1),
    ],
)
def test_hazards_are_seen(tmp_path, code, count):
    done = support.run("c++", "-xc++", "-c", "-", "-o", tmp_path / "isa.o", input=code)
    assert done.returncode == 0, done.stderr
    assert len(hazards(tmp_path / "isa.o")) == count
