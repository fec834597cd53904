import shutil
import sys

from tests import support


def test_a_checkout_that_hides_the_installed_package_is_named(tmp_path):
    (tmp_path / "moekit/kernels").mkdir(parents=True)
    for name in "__init__.py", "kernels/__init__.py", "kernels/_native.py":
        shutil.copyfile(support.ROOT / name, tmp_path / "moekit" / name)
    hide = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import moekit.kernels._native"
    result = support.run_python("-c", hide)
    assert result.returncode == 1
    version = "{}.{}".format(*sys.version_info)
    assert f"{tmp_path / 'moekit'} has no extension built for Python {version}" in result.stderr
