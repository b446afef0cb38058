"""Grouping C functions into shared libraries, and building those side by side."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from typing import NamedTuple

from scanengine._dump import dump
from scanengine.cpu import blas
from scanengine.cpu.compiler import Compiler
from scanengine.cpu.loader import Library
from scanengine.cpu.printer import NAME, as_c
from scanengine.cpu.threads import available_cores
from scanengine.loopir.ir import Function, Routine
from scanengine.lowering.c_source import header, value_type
from scanengine.perform import ROUTINES
from scanengine.toolchain.building import side_by_side

_LIBRARY_CHARACTERS = 16_000
"""About half a second of compiling: enough to outweigh starting the compiler."""


class LoadedCode(NamedTuple):
    addresses: dict[Function | Routine, int]
    libraries: list[Library]
    """The addresses are good for as long as these are kept."""


def build(callees: Collection[Function | Routine], compiler: Compiler, cache_dir: str) -> LoadedCode:
    """Equal functions are compiled once. The routines of ``product.h`` are built once for all programs."""
    texts = {x: as_c(x) for x in callees if isinstance(x, Function)}
    of_text: dict[str, tuple[str, str]] = {}
    for number, group in enumerate(_grouped(dict.fromkeys(texts.values()))):
        code = "\n".join(text.replace(NAME, f"se_{at}") for at, text in enumerate(group))
        dump(f"library{number}.c", code.__str__)
        of_text |= {text: (_source(compiler, code), f"se_{at}") for at, text in enumerate(group)}
    symbols: dict[Function | Routine, tuple[str, str]] = {x: of_text[text] for x, text in texts.items()}
    addresses: dict[Function | Routine, int] = {}
    for routine in (x for x in callees if isinstance(x, Routine)):
        if routine.dtype is None:
            addresses[routine] = ROUTINES[routine.name]
        elif routine.name == "blas":
            addresses[routine] = blas.gemm_address(routine.dtype)
        else:
            code = f"#define T {value_type(routine.dtype)}\n{header('cpu', 'product.h')}"
            symbols[routine] = _source(compiler, code), f"se_{routine.name}"

    sources = list(dict.fromkeys(source for source, _ in symbols.values()))
    jobs = [functools.partial(compiler.load, source, cache_dir=cache_dir) for source in sources]
    loaded = side_by_side(jobs, available_cores()) if len(jobs) > 1 else [job() for job in jobs]
    libraries = dict(zip(sources, loaded, strict=True))
    addresses |= {key: libraries[source].address(name) for key, (source, name) in symbols.items()}
    return LoadedCode(addresses, list(libraries.values()))


def _grouped(texts: Iterable[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    for text in texts:
        if not groups or sum(map(len, groups[-1])) >= _LIBRARY_CHARACTERS:
            groups.append([])
        groups[-1].append(text)
    return groups


def _source(compiler: Compiler, code: str) -> str:
    settings = f"#define SE_VECTOR_BYTES {compiler.vector_bytes}\n#define SE_TILE_ROWS {compiler.tile_rows}"
    shared = [header("lowering", name) for name in ("sizes.h", "scalar.h")]
    headers = [header("cpu", "prelude.h"), *shared, header("cpu", "vector_math.h")]
    return "\n".join([settings, *headers, code])
