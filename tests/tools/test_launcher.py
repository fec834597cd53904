"""tools/bazel and its cache, with small scripts in place of Bazel, conda and curl."""

import os
import shutil
import subprocess

import pytest

from tests import support

VERSION = (support.ROOT / ".bazelversion").read_text().strip()
UTILITIES = "bash cat chmod cp cut dirname flock mkdir realpath rm sed sha256sum sleep touch uname"


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def fake_bazel(path, version=VERSION):
    answer = f'[ "$1" = --version ] && echo "bazel {version}" && exit'
    return script(path, answer + '\nprintf "%s\\n" "$0" "$@"')


@pytest.fixture
def env(tmp_path):
    """A machine with a venv and basic utilities, and nothing that could reach a network."""
    script(tmp_path / "venv/bin/python", "true")
    (tmp_path / "bin").mkdir()
    for name in UTILITIES.split():
        os.symlink(shutil.which(name), tmp_path / "bin" / name)
    return {"HOME": f"{tmp_path}", "PATH": f"{tmp_path}/bin", "MOEKIT_VENV": f"{tmp_path}/venv"}


def start(env, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([support.ROOT / "tools/bazel", *arguments], env=env, **pipes)


def launch(env, *arguments):
    process = start(env, *arguments)
    stdout, stderr = process.communicate(timeout=120)
    return process.returncode, stdout.splitlines(), stderr


def fake_conda(tmp_path, last_step="true"):
    bazel = fake_bazel(tmp_path / "payload")
    script(
        tmp_path / "bin/micromamba",
        f"""while [ "$1" != --prefix ]; do shift; done
        echo run >> {tmp_path}/installs
        mkdir -p "$2/bin" "$2/conda-meta" && sleep 0.2
        cp {bazel} "$2/bin/bazel" && cp {bazel} "$2/bin/bazel-real" && {last_step}""",
    )


def test_bazel_real_gets_the_arguments_unchanged(env, tmp_path):
    bazel = fake_bazel(tmp_path / "elsewhere/bazel")
    result = launch({**env, "BAZEL_REAL": str(bazel)}, "run", "two words", "")
    assert result == (0, [str(bazel), "run", "two words", ""], "")


@pytest.mark.parametrize(("version", "used"), [(VERSION, True), (VERSION + "0", False)])
def test_bazel_on_path_is_used_only_at_the_right_version(env, tmp_path, version, used):
    bazel = fake_bazel(tmp_path / "bin/bazel", version)
    fake_conda(tmp_path)
    status, words, _ = launch(env, "build")
    assert status == 0
    assert (words[0] == str(bazel)) == used


def test_concurrent_launches_install_once(env, tmp_path):
    fake_conda(tmp_path)
    for process in [start(env, "build") for _ in range(3)]:
        program, javabase, command = process.communicate(timeout=120)[0].splitlines()
        assert program.endswith("/bin/bazel-real")
        assert javabase.startswith("--server_javabase=")
        assert command == "build"
    assert (tmp_path / "installs").read_text() == "run\n"


def test_a_failed_install_is_redone(env, tmp_path):
    fake_conda(tmp_path, last_step="false")
    assert launch(env, "build")[0] == 2
    fake_conda(tmp_path)
    assert launch(env, "build")[0] == 0


def test_a_half_made_venv_is_redone_and_then_reused(env, tmp_path):
    del env["MOEKIT_VENV"]
    env["BAZEL_REAL"] = str(fake_bazel(tmp_path / "bazel"))
    os.symlink(shutil.which("env"), tmp_path / "bin/env")
    script(
        tmp_path / "bin/python3",
        f"""case "$2" in
          venv) [ ! -e "$3" ] && mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
          pip) echo run >> {tmp_path}/installs; [ -e {tmp_path}/online ] ;;
        esac""",
    )
    assert launch(env, "build")[0] == 2
    (tmp_path / "online").touch()
    assert [launch(env, "build")[0] for _ in range(2)] == [0, 0]
    assert (tmp_path / "installs").read_text() == "run\nrun\n"


def test_a_download_with_the_wrong_checksum_is_not_run(env, tmp_path):
    payload = fake_bazel(tmp_path / "payload")
    script(tmp_path / "bin/curl", f'while [ "$1" != --output ]; do shift; done; cp {payload} "$2"')
    status, words, stderr = launch(env, "build")
    assert (status, words) == (2, [])
    assert "checksum" in stderr


@pytest.mark.parametrize("variable", ["MOEKIT_VENV", "BAZEL_REAL"])
def test_a_wrong_setting_is_named(env, tmp_path, variable):
    status, _, stderr = launch({**env, variable: str(tmp_path / "absent")}, "build")
    assert status == 2
    assert variable in stderr
