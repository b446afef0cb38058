"""Checkpoints: safetensors files that carry a format version and a checksum. Nothing is unpickled.

A model's tensors have the names of its ``state_dict``. Any others are named ``{section}/{name}``.
A name that the format cannot hold, or that would be misread, is stored escaped, as ``/"{name}"``.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import stat
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

import scanengine as se
from scanengine.nn._module import Module
from scanengine.nn._state import UnmatchedKeys, checked_state, read_state, set_all
from scanengine.nn.optim._base import state_of

Arrays = dict[str, NDArray[Any]]
File = str | os.PathLike[str]

_VERSION = 1
_VERSION_KEY = "scanengine.version"
_SECTIONS = ("optimizer", "best")
_NEEDS_QUOTING = re.compile(rf'\A(__metadata__\Z|/"|({"|".join(_SECTIONS)})/)|[\ud800-\udfff]')
_MAX_HEADER_BYTES = 100_000_000
"""The limit of safetensors itself."""


class Checkpoint(NamedTuple):
    model: Arrays
    optimizer: Arrays
    best: Arrays
    """The weights of the best epoch so far, for early stopping."""
    run: dict[str, Any]
    """What `fit` needs to go on, as JSON."""


def save(module: Module, path: File, *, optimizer: Mapping[se.SharedVariable, Any] | None = None) -> None:
    """Write the module's state, and that of `optimizer` if given. A failure leaves the old file."""
    if not isinstance(module, Module):
        raise TypeError(f"save takes a module and then a path, but its first argument is {module!r}")
    write_checkpoint(path, snapshot(module, optimizer))


def load(
    module: Module,
    path: File,
    *,
    optimizer: Mapping[se.SharedVariable, Any] | None = None,
    strict: bool = True,
) -> UnmatchedKeys:
    """Set the module's state, and that of `optimizer` if given, from a file of `save` or `fit`.

    Raises
    ------
    ValueError
        If the file is truncated, damaged, foreign or too new, or its tensors do not fit. Nothing
        is then loaded.
    """
    if not isinstance(module, Module):
        raise TypeError(f"load takes a module and then a path, but its first argument is {module!r}")
    return restore(read_checkpoint(path), module, optimizer, strict=strict)


def snapshot(module: Module, updates: Mapping[se.SharedVariable, Any] | None) -> Checkpoint:
    kept = {} if updates is None else state_of(updates, module._variables().values())
    return Checkpoint(module.state_dict(), read_state(kept), {}, {})


def restore(
    checkpoint: Checkpoint, module: Module, updates: Mapping[se.SharedVariable, Any] | None, *, strict: bool
) -> UnmatchedKeys:
    variables = module._variables()
    values, unmatched = checked_state(type(module).__name__, variables, checkpoint.model, strict=strict)
    if updates is not None:
        kept = state_of(updates, variables.values())
        values |= checked_state("the optimiser", kept, checkpoint.optimizer, strict=True)[0]
    set_all(values)
    return unmatched


def write_checkpoint(path: File, checkpoint: Checkpoint) -> None:
    tensors = {_quoted(name): array for name, array in checkpoint.model.items()}
    for section in _SECTIONS:
        tensors |= {
            f"{section}/{_quoted(name)}": array for name, array in getattr(checkpoint, section).items()
        }
    tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    run = json.dumps(checkpoint.run)
    metadata = {_VERSION_KEY: str(_VERSION), "run": run, "crc32": _checksum(tensors, run)}
    try:
        _write_atomically(Path(path), safetensors.numpy.save(tensors, metadata))
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _quoted(name: str) -> str:
    return f'/"{name.encode("unicode_escape").decode()}"' if _NEEDS_QUOTING.search(name) else name


def _unquoted(name: str) -> str:
    return name[2:-1].encode().decode("unicode_escape") if name.startswith('/"') else name


def _write_atomically(path: Path, data: bytes) -> None:
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    if old and not stat.S_ISREG(old.st_mode):
        path.write_bytes(data)  # a rename would put a file in the place of a pipe, or of /dev/null
        return
    path = Path(os.path.realpath(path))  # write through a link, and not over it
    unfinished = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with unfinished.open("xb") as file:
            if old:
                _copy_access(old, file.fileno())
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):  # only root may do the second
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    os.fchmod(descriptor, old.st_mode & 0o777)


def read_checkpoint(path: File) -> Checkpoint:
    try:
        with Path(path).open("rb") as file:
            tensors, run = _decoded(file)
    except ValueError as error:
        raise ValueError(f"cannot load {os.fspath(path)}: {error}") from None
    parts: dict[str, Arrays] = {section: {} for section in ("", *_SECTIONS)}
    for name, array in tensors.items():
        section = _section_of(name)
        parts[section][_unquoted(name.removeprefix(f"{section}/") if section else name)] = array
    return Checkpoint(parts[""], parts["optimizer"], parts["best"], run)


def _section_of(name: str) -> str:
    return next((section for section in _SECTIONS if name.startswith(f"{section}/")), "")


def _decoded(file: BinaryIO) -> tuple[Arrays, dict[str, Any]]:
    """The header is read first, so that a foreign file is refused however large it is."""
    header = _header(file)
    metadata = _metadata(header)
    if (version := metadata.get(_VERSION_KEY)) is None:
        raise ValueError(
            "it is a safetensors file, but not a checkpoint of scanengine; "
            "for its weights, use module.load_state_dict(safetensors.numpy.load_file(path))"
        )
    if version != str(_VERSION):
        raise ValueError(f"it has format version {version}, and this release reads only version {_VERSION}")
    try:
        tensors = safetensors.numpy.load(header + file.read())
    except (safetensors.SafetensorError, KeyError) as error:
        raise ValueError(f"it is truncated or damaged ({error})") from None
    run = str(metadata.get("run"))
    if metadata.get("crc32") != _checksum(tensors, run):
        raise ValueError("it is damaged: its contents do not match their checksum")
    return tensors, json.loads(run)


def _header(file: BinaryIO) -> bytes:
    """A safetensors file starts with the length of its header, and then that header as JSON."""
    data = file.read(9)
    if len(data) < 9:
        raise ValueError(f"it is truncated: it has only {len(data)} bytes")
    if data[8:9] != b"{":
        if data.startswith((b"PK", b"\x80")):
            raise ValueError("it is a zip archive or a pickle, as torch.save writes, and not safetensors")
        raise ValueError("it is not a safetensors file")
    end = 8 + int.from_bytes(data[:8], "little")
    if not 9 < end <= 8 + _MAX_HEADER_BYTES:
        raise ValueError("it is damaged, or not a safetensors file: its header has an impossible length")
    data += file.read(end - len(data))
    if end > len(data):
        raise ValueError(f"it is truncated: it has {len(data)} bytes, and its header alone needs {end}")
    return data


def _metadata(header: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(header[8:]).get("__metadata__") or {})
    except (ValueError, TypeError, RecursionError):
        raise ValueError("it is damaged: its header is not valid") from None


def _checksum(tensors: Arrays, run: str) -> str:
    crc = zlib.crc32(run.encode())
    for name in sorted(tensors):
        array = tensors[name]
        crc = zlib.crc32(array.tobytes(), zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), crc))
    return f"{crc:08x}"
