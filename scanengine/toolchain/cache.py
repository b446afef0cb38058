"""Compiled code on disk.

A file is built under a temporary name and renamed, so there is no lock to go stale, and it ends
with a digest of its name and contents, so a damaged one is built again and never loaded.
"""

from __future__ import annotations

import contextlib
import grp
import hashlib
import os
import pwd
import re
import shutil
import stat
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from scanengine._config import spare_cache
from scanengine.toolchain.building import BUILD_SECONDS, CompilerFailure

MAX_BYTES = 512 * 2**20
_DIGEST_BYTES = 32
_ATTEMPTS = 3
_OUTPUT_CHARACTERS = 4000
_SOURCE_SUFFIXES = {".so": ".c", ".cubin": ".cu"}
# The user may keep other things in the folder, so only names that must be ours are ever deleted.
_FILE = re.compile(r"[0-9a-f]{40}\.(so|c|cubin|cu)")
_WORKSHOP = re.compile(r"build-[0-9a-f]{40}-\w+")

_Loaded = TypeVar("_Loaded")
_warned: dict[str, object] = {}


class Recipe(NamedTuple):
    source: str
    settings: Sequence[str]
    """All else that the result depends on: the compiler, its options and the processor."""
    suffix: str
    build: Callable[[Path], object]
    """Writes the path that it is given, in a folder of its own, or raises `CompilerFailure`."""

    @property
    def name(self) -> str:
        key = "\0".join([self.source, *self.settings]).encode(errors="surrogatepass")
        return hashlib.sha256(key).hexdigest()[:40] + self.suffix


def cached(folder: str, recipe: Recipe, load: Callable[[Path], _Loaded]) -> _Loaded:
    """What `load` makes of the recipe's file, which is built if need be.

    A folder that cannot be used gives one warning, and the user's folder among the temporary files
    stands in for it.
    """
    try:
        return _fetch(Path(os.path.realpath(folder)), recipe, load)
    except OSError as error:
        complaint = f"scanengine cannot keep compiled code in {folder} ({_reason(error)})"
    remedy = "set se.config.cache_dir to a folder of your own that has room and may hold programs"
    spare: str | Path = "a temporary folder"
    try:
        spare = Path(spare_cache())
        loaded = _fetch(spare, recipe, load)
    except OSError as error:
        raise RuntimeError(f"{complaint} or in {spare} ({_reason(error)}); {remedy}") from None
    if _warned.setdefault(folder, mine := object()) is mine:  # one step, since threads build side by side
        warnings.warn(f"{complaint}, so it uses {spare}; {remedy}", RuntimeWarning, stacklevel=2)
    return loaded


def contents(path: Path) -> bytes:
    """What the recipe wrote."""
    return path.read_bytes()[:-_DIGEST_BYTES]


def claim(folder: Path) -> None:
    """Make `folder` if need be. Raises an OSError if someone else could put code in it."""
    for missing in reversed([each for each in (folder, *folder.parents) if not os.path.lexists(each)]):
        missing.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode):
        raise NotADirectoryError("it is not a folder")
    if status.st_uid != os.geteuid():
        raise PermissionError("it belongs to another user")
    if status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)):
        raise PermissionError("other users can write to it, which `chmod go-w` would stop")


def _is_own_group(number: int) -> bool:
    """Many systems give each user a group to themselves, and let it write to every new folder."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(number)
    except KeyError:
        return False
    return number == user.pw_gid and {group.gr_name, *group.gr_mem} == {user.pw_name}


def _reason(error: OSError) -> str:
    return error.strerror or str(error)


def _fetch(folder: Path, recipe: Recipe, load: Callable[[Path], _Loaded]) -> _Loaded:
    """Another process may trim the file, or the user delete the folder, at any moment."""
    path, attempts = folder / recipe.name, _ATTEMPTS
    while True:
        attempts -= 1
        is_built = False
        try:
            claim(folder)
            if _is_whole(path):
                with contextlib.suppress(OSError):
                    os.utime(path)  # the least recently used go first
            else:
                _build(path, recipe)
            is_built = True
            return load(path)
        except OSError as error:
            if not (attempts and (is_built or isinstance(error, FileNotFoundError))):
                raise


def _is_whole(path: Path) -> bool:
    try:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
            return False
        data = path.read_bytes()
    except OSError:
        return False
    return _digest(path.name, data[:-_DIGEST_BYTES]) == data[-_DIGEST_BYTES:]


def _digest(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


def _build(path: Path, recipe: Recipe) -> None:
    _sweep(path.parent)  # first, since that may be what makes room
    build_directory = tempfile.mkdtemp(dir=path.parent, prefix=f"build-{path.stem}-")
    draft = Path(build_directory, path.name)
    try:
        recipe.build(draft)
        digest = _digest(draft.name, draft.read_bytes())
        with draft.open("ab") as file:
            file.write(digest)
        # Over NFS, replacing a file that another machine has loaded would pull it from under that one.
        if not _is_whole(path):
            _publish(draft, path)
    except CompilerFailure as failure:
        # If the folder was deleted under the compiler, this write fails too, and the build is tried again.
        source = draft.with_suffix(_SOURCE_SUFFIXES[recipe.suffix])
        source.write_text(recipe.source, "utf-8")
        _publish(source, kept := path.with_name(source.name))
        raise RuntimeError(f"{failure.summary} on {kept}:\n{_abridged(failure.output)}") from None
    finally:
        shutil.rmtree(build_directory, ignore_errors=True)


def _abridged(output: str) -> str:
    """The first error is the cause, and the last line says how it ended."""
    half = _OUTPUT_CHARACTERS // 2
    return output if len(output) <= _OUTPUT_CHARACTERS else f"{output[:half]}\n...\n{output[-half:]}"


def _publish(draft: Path, path: Path) -> None:
    draft.chmod(0o600)
    draft.replace(path)
    _trim(path)


def _trim(newest: Path) -> None:
    """Delete the least recently used of the files whose names start with the same digit as `newest`.

    Each digit has an equal share of `MAX_BYTES`, so the bound holds after every build without a
    look at every file.
    """
    others = []
    for name in os.listdir(newest.parent):
        if name[0] == newest.name[0] and name != newest.name and _FILE.fullmatch(name):
            with contextlib.suppress(OSError):  # another process may be trimming too
                others.append((newest.with_name(name).lstat(), name))
    room = MAX_BYTES // 16 - newest.stat().st_size
    for status, name in sorted(others, key=lambda other: -other[0].st_mtime):
        room -= status.st_size
        if room < 0:
            with contextlib.suppress(OSError):
                newest.with_name(name).unlink()


def _sweep(folder: Path) -> None:
    """Delete what killed builds have left. Only age can tell, since a builder may be on another machine."""
    for name in filter(_WORKSHOP.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError):
            if time.time() - (folder / name).lstat().st_mtime > 2 * BUILD_SECONDS:
                shutil.rmtree(folder / name)
