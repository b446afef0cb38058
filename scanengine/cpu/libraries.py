"""Grouping C functions into shared libraries, and building those side by side."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from scanengine.cpu.compiler import Compiler
from scanengine.cpu.loader import Library
from scanengine.cpu.threads import available_cores
from scanengine.lowering.building import side_by_side
from scanengine.lowering.c_source import header

_LIBRARY_CHARACTERS = 16_000
"""About half a second of compiling: enough to outweigh starting the compiler."""


class CFunction(NamedTuple):
    returns: str
    text: str
    """Its parameter list and body."""


class Routine(NamedTuple):
    """A function of ``product.h``, which is built once for all programs."""

    name: str
    type: str


class Code(NamedTuple):
    addresses: dict[int, int]
    libraries: list[Library]
    """The addresses are good for as long as these are kept."""


def build(functions: Mapping[int, CFunction | Routine], compiler: Compiler, cache_dir: str) -> Code:
    groups: list[dict[int, CFunction]] = []
    symbols: dict[int, tuple[str, str]] = {}
    room = 0
    for key, function in functions.items():
        if isinstance(function, Routine):
            symbols[key] = (
                _source(compiler, f"#define T {function.type}\n{header('cpu', 'product.h')}"),
                function.name,
            )
            continue
        if room <= 0:
            groups.append({})
            room = _LIBRARY_CHARACTERS
        groups[-1][key] = function
        room -= len(function.text)
    for group in groups:
        source = _source(compiler, "\n".join(f"{f.returns} se_{key}{f.text}" for key, f in group.items()))
        symbols |= {key: (source, f"se_{key}") for key in group}

    sources = list(dict.fromkeys(source for source, _ in symbols.values()))
    jobs = [functools.partial(compiler.load, source, cache_dir=cache_dir) for source in sources]
    loaded = side_by_side(jobs, available_cores()) if len(jobs) > 1 else [job() for job in jobs]
    libraries = dict(zip(sources, loaded, strict=True))
    addresses = {key: libraries[source].address(name) for key, (source, name) in symbols.items()}
    return Code(addresses, list(libraries.values()))


def _source(compiler: Compiler, code: str) -> str:
    settings = f"#define SE_VECTOR_BYTES {compiler.vector_bytes}\n#define SE_TILE_ROWS {compiler.tile_rows}"
    headers = [header("cpu", "prelude.h"), header("lowering", "scalar.h"), header("cpu", "vector_math.h")]
    return "\n".join([settings, *headers, code])
