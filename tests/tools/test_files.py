"""No write destroys what it was not asked to replace."""

import os
import signal
import stat

import pytest

from moekit import _files
from tests import support

KILLED = """
import os, pathlib, signal, sys
from moekit import _files
with _files.{}:
    os.kill(os.getpid(), signal.SIGKILL)
"""


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("bits", [0o600, 0o664, 0o444])
def test_a_file_keeps_its_mode_and_its_link(bits, tmp_path):
    (target := tmp_path / "target").write_text("old")
    target.chmod(bits)
    os.utime(target, (0, 0))
    (link := tmp_path / "link").symlink_to("target")
    _files.write(link, b"new")
    assert (link.is_symlink(), target.read_text(), mode(target)) == (True, "new", bits)
    assert target.stat().st_mtime > 0
    assert sorted(os.listdir(tmp_path)) == ["link", "target"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_file_keeps_its_owner(tmp_path):
    (path := tmp_path / "file").touch()
    try:
        os.chown(path, 12, 34)
    except OSError:
        pytest.skip("this sandbox has one user")
    _files.write(path, b"new")
    assert (path.stat().st_uid, path.stat().st_gid) == (12, 34)


def test_a_new_file_gets_the_usual_mode_even_with_the_longest_name(tmp_path):
    (tmp_path / "plain").touch()
    _files.write(path := tmp_path / ("x" * 255), b"")
    assert mode(path) == mode(tmp_path / "plain")


def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        _files.write(path, b"new")
        assert reader.read() == b"new" and path.is_fifo()


def test_errors_name_the_users_path(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for path in (tmp_path, tmp_path / "absent/file", tmp_path / "loop"):
        with pytest.raises(OSError) as caught:
            _files.write(path, b"")
        assert caught.value.filename == str(path)
    assert os.listdir(tmp_path) == ["loop"]


@pytest.mark.parametrize("killed", ["file", "new folder", "empty folder"])
def test_a_retry_removes_what_a_killed_writer_left(killed, tmp_path):
    path = tmp_path if killed == "empty folder" else tmp_path / "result"
    call = "replacing({})" if killed == "file" else "new_folder({}, last='file')"
    script = KILLED.format(call.format("pathlib.Path(sys.argv[1])"))
    assert support.run_python("-c", script, path).returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob(".*.partial"))) == 1
    if killed == "file":
        _files.write(path, b"")
    else:
        with _files.new_folder(path, last="file") as folder:
            (folder / "file").touch()
    assert os.listdir(tmp_path) == ["file" if killed == "empty folder" else "result"]


def test_a_running_writer_is_left_alone(tmp_path):
    with _files.new_folder(tmp_path, last="file") as folder:
        (folder / "file").write_text("first")
        with pytest.raises(FileExistsError, match="another process is writing"):
            _files.check_new_folder(tmp_path)
        _files.write(tmp_path / "other", b"second")
    assert [path.read_text() for path in sorted(tmp_path.iterdir())] == ["first", "second"]


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    with pytest.raises(FileExistsError), _files.new_folder(tmp_path, last="file") as folder:
        (folder / "file").write_text("ours")
        (tmp_path / "file").write_text("theirs")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


def test_an_empty_folder_keeps_its_mode_and_its_link(tmp_path):
    (target := tmp_path / "target").mkdir(mode=0o700)
    (link := tmp_path / "link").symlink_to("target")
    with _files.new_folder(link, last="file") as folder:
        (folder / "file").touch()
    assert (link.is_symlink(), os.listdir(target), mode(target)) == (True, ["file"], 0o700)
