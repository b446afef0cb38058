"""Replacing a file so that a failure leaves the old one whole."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path

File = str | os.PathLike[str]


def write_atomically(path: File, data: bytes) -> None:
    with _blamed_on(path):
        old = _status(path)
        if old and not stat.S_ISREG(old.st_mode):
            Path(path).write_bytes(data)  # a rename would put a file in the place of a pipe, or of /dev/null
            return
        with _temporary_beside(path) as unfinished:
            with unfinished.open("xb") as file:
                if old:
                    _copy_access(old, file.fileno())
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(os.path.realpath(path))  # write through a link, and not over it


def check_writable(path: File) -> None:
    """Raise the OSError that `write_atomically` would, as far as it can be foreseen."""
    with _blamed_on(path):
        old = _status(path)
        if old and stat.S_ISDIR(old.st_mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not old or stat.S_ISREG(old.st_mode):
            with _temporary_beside(path) as unfinished:
                unfinished.touch(exist_ok=False)


@contextlib.contextmanager
def _blamed_on(path: File) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _status(path: File) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def _temporary_beside(path: File) -> Iterator[Path]:
    temporary = Path(os.path.realpath(path)).with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        yield temporary
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):  # only root may do the second
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    os.fchmod(descriptor, old.st_mode & 0o777)
