"""Describing a module in text: its arguments, and a table of its layers."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import scanengine as se
import scanengine.tensor as T
from scanengine.nn._members import Holder, members
from scanengine.tensor import _pytrees as pytrees

Results = dict[int, Any]
"""What each module first returned, by its id."""

_results: ContextVar[Results | None] = ContextVar("results", default=None)


@contextmanager
def recorded_results() -> Iterator[Results]:
    results: Results = {}
    token = _results.set(results)
    try:
        yield results
    finally:
        _results.reset(token)


def record(module: Holder, result: Any) -> None:
    if (results := _results.get()) is not None:
        results.setdefault(id(module), result)


def title(module: Holder) -> str:
    """The class, with those of its arguments that it keeps as attributes and that are not the defaults."""
    shown = []
    for name, parameter in inspect.signature(type(module)).parameters.items():
        value = vars(module).get(name, parameter.default)
        if name == "bias" and name in vars(module) and not isinstance(value, bool):
            value = value is not None
        if isinstance(value, tuple) and value and all(type(n) is int and n == value[0] for n in value):
            value = value[0] if name != "normalized_shape" or len(value) == 1 else value
        if _is_plain(value) and not (_is_plain(parameter.default) and value == parameter.default):
            shown.append(repr(value) if parameter.default is parameter.empty else f"{name}={value!r}")
    return f"{type(module).__name__}({', '.join(shown)})"


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)


def table(root: Holder, trained: Sequence[se.SharedVariable], results: Results | None) -> str:
    """A row for each module, and under it one for each variable. A tied variable counts once."""
    rows = [("layer", "", "shape" if results is None else "output or shape", "parameters")]
    parameters = set(trained)
    depths, seen = {id(root): -1}, set()
    for path, x, owner in members(root):
        indent = "  " * (depths[id(owner)] + 1)
        if isinstance(x, Holder):
            depths[id(x)] = depths[id(owner)] + 1
            inside = {each.value for each in members(x) if isinstance(each.value, se.SharedVariable)}
            returned, _ = pytrees.flatten((results or {}).get(id(x)))
            outputs = [y for y in returned if isinstance(y, T.TensorVariable)]
            total = sum(map(_count, inside & parameters))
            rows.append((indent + (path or "(all)"), title(x), ", ".join(map(_shape, outputs)), f"{total:,}"))
        elif isinstance(x, se.SharedVariable):
            note = "tied" if x in seen else f"{_count(x):,}" if x in parameters else "not trained"
            rows.append((indent + path, x.dtype, _shape(x), note))
            seen.add(x)
    return aligned(rows, "<<<>")


def aligned(rows: Sequence[Sequence[str]], alignments: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (zip(row, alignments, widths, strict=True) for row in rows)
    return "\n".join("  ".join(f"{cell!s:{side}{width}}" for cell, side, width in line) for line in lines)


def _count(x: se.SharedVariable) -> int:
    return math.prod(x.get_value(borrow=True).shape)


def _shape(x: T.TensorVariable) -> str:
    def known(size: T.TensorVariable) -> str:
        try:
            return str(operator.index(size))
        except TypeError:
            return "?"

    return f"[{', '.join(map(known, x.shape))}]"
