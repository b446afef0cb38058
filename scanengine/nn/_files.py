"""Checkpoints: safetensors files that carry a format version and a checksum. Nothing is unpickled.

A model's tensors have the names of its ``state_dict``. Any others are named ``{section}/{name}``.
A name that the format cannot hold, or that would be misread, is stored escaped, as ``/"{name}"``.
"""

from __future__ import annotations

import functools
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

import scanengine as se
from scanengine.nn._atomic import File, write_atomically
from scanengine.nn._module import Module
from scanengine.nn._names import UnmatchedKeys
from scanengine.nn._safetensors import Arrays, Header, read_header, read_tensors
from scanengine.nn._state import check_names, checked_state, read_state, set_all
from scanengine.nn.optim._base import state_of

_VERSION = 1
_VERSION_KEY = "scanengine.version"
_SECTIONS = ("optimizer", "best")
_NEEDS_QUOTING = re.compile(rf'\A(__metadata__\Z|/"|({"|".join(_SECTIONS)})/)|[\ud800-\udfff]')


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
    """Set the module's state, and that of `optimizer` if given, from a safetensors file.

    The file is one of `save` or `fit`, or holds another library's ``state_dict``, which is taken as
    by `Module.load_state_dict`.

    Raises
    ------
    ValueError
        If the file is truncated, damaged, of another format or too new, or its tensors do not fit.
        Nothing is then loaded.
    """
    if not isinstance(module, Module):
        raise TypeError(f"load takes a module and then a path, but its first argument is {module!r}")
    if isinstance(path, Mapping):
        raise TypeError("load takes a path; for a mapping of weights use module.load_state_dict")
    vet = functools.partial(check_names, type(module).__name__, module._variables()) if strict else None
    return restore(read_checkpoint(path, vet), module, optimizer, strict=strict)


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
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def _quoted(name: str) -> str:
    return f'/"{name.encode("unicode_escape").decode()}"' if _NEEDS_QUOTING.search(name) else name


def _unquoted(name: str) -> str:
    return name[2:-1].encode().decode("unicode_escape") if name.startswith('/"') else name


def read_checkpoint(path: File, vet_names: Callable[[list[str]], None] | None = None) -> Checkpoint:
    """Another library's file gives weights alone. `vet_names` may refuse it before they are read."""
    with Path(path).open("rb") as file, _naming(path):
        header = read_header(file)
        if _is_checkpoint(header):
            _check_version(header)
            return _checkpoint_of(header, read_tensors(file, header))
        try:
            if vet_names:
                vet_names(header.names)
        except ValueError as error:
            raise ValueError(f"it is not a checkpoint of scanengine, and as a state_dict {error}") from None
        return Checkpoint(read_tensors(file, header), {}, {}, {})


@contextmanager
def _naming(path: File) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {os.fspath(path)}: {error}") from None


def _is_checkpoint(header: Header) -> bool:
    """Damage to the version's key must not turn a checkpoint into a file that has no checksum."""
    return _VERSION_KEY in header.metadata or header.metadata.keys() >= {"run", "crc32"}


def _check_version(header: Header) -> None:
    if (version := header.metadata.get(_VERSION_KEY)) is None:
        raise ValueError("it is damaged: it has no format version")
    if version != str(_VERSION):
        raise ValueError(f"it has format version {version}, and this release reads only version {_VERSION}")


def _checkpoint_of(header: Header, tensors: Arrays) -> Checkpoint:
    run = str(header.metadata.get("run"))
    if header.metadata.get("crc32") != _checksum(tensors, run):
        raise ValueError("it is damaged: its contents do not match their checksum")
    parts: dict[str, Arrays] = {section: {} for section in ("", *_SECTIONS)}
    for name, array in tensors.items():
        section = _section_of(name)
        parts[section][_unquoted(name.removeprefix(f"{section}/") if section else name)] = array
    return Checkpoint(parts[""], parts["optimizer"], parts["best"], json.loads(run))


def _section_of(name: str) -> str:
    return next((section for section in _SECTIONS if name.startswith(f"{section}/")), "")


def _checksum(tensors: Arrays, run: str) -> str:
    crc = zlib.crc32(run.encode())
    for name in sorted(tensors):
        array = tensors[name]
        crc = zlib.crc32(array.tobytes(), zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), crc))
    return f"{crc:08x}"
