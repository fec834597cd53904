"""Markers, and an import path that is the same under Bazel and plain pytest."""

import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

_TESTS = Path(os.path.abspath(__file__)).parent
_OPT_IN_MARKERS = {"real_model": "//tests:real_model", "slow": "--config=slow //..."}

# `python -m pytest` puts the checkout on sys.path, where transformers would find a bare `kernels`.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _TESTS.parent.resolve()]
os.environ["PYTHONSAFEPATH"] = "1"

# A folder of packages that hide the venv's, here and in children. CI's has the oldest transformers.
if _OVERLAY := os.getenv("MOEKIT_TEST_OVERLAY"):
    assert os.listdir(_OVERLAY)
    sys.path.insert(0, _OVERLAY)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_OVERLAY, os.getenv("PYTHONPATH")]))

# Imported now, or pytest would load a checkout called moekit in place of the installed package.
import moekit  # noqa: E402, F401

# A folder that holds only a link to tests/ lets this process and its children `import tests.x`.
_IMPORT_ROOT = tempfile.mkdtemp(prefix="moekit-tests-")
os.symlink(_TESTS, Path(_IMPORT_ROOT, "tests"))
sys.path.insert(0, _IMPORT_ROOT)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_IMPORT_ROOT, os.getenv("PYTHONPATH")]))


@functools.cache
def _has_gpu():
    # Without a driver's device file there is no need to spend seconds importing torch.
    if not any(os.path.exists(device) for device in ("/dev/nvidiactl", "/dev/dxg")):
        return False
    import torch

    return torch.cuda.is_available()


def _asked_for(config, marker):
    selection = config.getoption("markexpr").replace(f"not {marker}", "")
    return marker in selection or os.environ.get(f"MOEKIT_TEST_{marker.upper()}") == "1"


def pytest_configure(config):
    if not _has_gpu():
        os.environ.setdefault("TRITON_INTERPRET", "1")
    if not _asked_for(config, "real_model"):
        os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_unconfigure():
    shutil.rmtree(_IMPORT_ROOT, ignore_errors=True)


def pytest_collection_modifyitems(config, items):
    reasons = {
        marker: f"{marker}: run with `pytest -m {marker}` or `tools/bazel test {bazel_arguments}`"
        for marker, bazel_arguments in _OPT_IN_MARKERS.items()
        if not _asked_for(config, marker)
    }
    if not _has_gpu():
        reasons["gpu"] = "needs a CUDA GPU"
    for item in items:
        for marker, reason in reasons.items():
            if item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))
