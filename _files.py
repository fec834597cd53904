"""Writing files and folders without risk to what is there. Every writer of a user's file uses this.

New content is made in a hidden, private folder beside its destination, and renamed into place once
it is whole. The writer holds a lock on that folder, so the next write there can tell the folder of
a killed writer from that of a running one, and removes it.
"""

import contextlib
import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_PARTIAL = re.compile(r"\.moekit-[0-9a-f]{32}\.partial")


def write(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` only once it is whole and on disk.

    As with `open`, a symbolic link is followed, and a file keeps its mode and its owner.
    """
    with _blaming(path):
        if path.exists() and not path.is_file():  # A device or a pipe must stay what it is.
            with open(path, "wb") as file:
                yield file
            return
        target = _resolve(path)
        with _staging(target.parent) as partial:
            with open(partial, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                _copy_access(target, partial)
            partial.replace(target)


def check_new_folder(path: Path) -> None:
    """Raises unless `path` is absent or an empty folder."""
    if not path.exists():
        return
    if not path.is_dir():
        raise FileExistsError(f"{path} already exists and is not an empty folder")
    _remove_abandoned(path)
    if name := min(os.listdir(path), default=None):
        cause = "another process is writing to it" if _PARTIAL.fullmatch(name) else f"it has {name}"
        raise FileExistsError(f"{path} already exists and is not an empty folder: {cause}")


@contextlib.contextmanager
def new_folder(path: Path, *, last: str) -> Iterator[Path]:
    """A folder to fill, whose files appear at `path` only once they are all on disk.

    An empty folder at `path` stays, with its mode, and as the working directory or mount point
    that it may be. The files then move in one by one, ending with the one called `last`.
    """
    check_new_folder(path)
    target = _resolve(path)
    in_place = target.exists()
    target.parent.mkdir(parents=True, exist_ok=True)
    with _staging(target if in_place else target.parent) as partial:
        partial.mkdir()
        yield partial
        files = sorted(partial.iterdir(), key=lambda file: file.name == last)
        for file in (*files, partial):
            _flush(file)
        if not in_place:
            partial.rename(target)
        elif taken := [file.name for file in files if os.path.lexists(target / file.name)]:
            raise FileExistsError(f"{path / taken[0]} was made by another process meanwhile")
        else:
            for file in files:
                file.rename(target / file.name)
    _flush(target if in_place else target.parent)


def _resolve(path: Path) -> Path:
    with contextlib.suppress(FileNotFoundError):
        path.stat()  # A loop of links is an error.
    return Path(os.path.realpath(path))


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Errors name the user's path, and not a hidden one."""
    try:
        yield
    except OSError as error:
        if error.errno is None or not (error.filename is None or _PARTIAL.search(str(error))):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextlib.contextmanager
def _staging(parent: Path) -> Iterator[Path]:
    """A free path on the file system of `parent`. Whatever is left there is removed."""
    _remove_abandoned(parent)
    while True:
        folder = parent / f".moekit-{uuid.uuid4().hex}.partial"
        folder.mkdir(mode=0o700)
        try:
            with contextlib.ExitStack() as stack:
                try:
                    lock = stack.enter_context(open(folder / "lock", "ab"))
                except FileNotFoundError:
                    continue
                with contextlib.suppress(OSError):  # Without locks, no one else can remove it.
                    fcntl.flock(lock, fcntl.LOCK_EX)
                # Another writer may have found the folder before it was locked, and removed it.
                if (folder / "lock").exists():
                    yield folder / "new"
                    return
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(".moekit-*.partial"):
        if _PARTIAL.fullmatch(folder.name) and not folder.is_symlink():
            with contextlib.suppress(OSError), open(folder / "lock", "ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


def _copy_access(old: Path, new: Path) -> None:
    status = old.stat()
    for owner in (status.st_uid, -1):  # Only root may give a file away; others keep the group.
        with contextlib.suppress(OSError):
            os.chown(new, owner, status.st_gid)
    shutil.copystat(old, new)  # This includes access control lists, and the times.
    os.utime(new)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
