"""Printing a graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TextIO

from scanengine._graph_printer import Line, Listing, with_origins
from scanengine.graph.node import Value
from scanengine.runtime.function import Function
from scanengine.runtime.jit import Jitted
from scanengine.tensor._variable import TensorVariable


def debugprint(x: Any, *, file: TextIO | Literal["str"] | None = None, origins: bool = True) -> str | None:
    """Print the graph of a variable, of a list or dict of them, or of a function, with its shapes.

    It is the program as written; `Function.explain` gives what the compiler made of it.
    Of a `jit` function it prints the trace that the last call used.

    Parameters
    ----------
    file
        Where to write, by default standard output. With ``"str"`` the text is returned instead.
    origins
        Whether each line ends with the place in the source that made it.

    Examples
    --------
    >>> x = T.tensor("x", shape=("T", 3))
    >>> se.debugprint(T.tanh(x.T), origins=False)
    x: float32[T, 3] = input
    %1: float32[3, T] = transpose(x)
    %2: float32[3, T] = tanh(%1)
    return %2
    """
    if isinstance(x, Jitted):
        if x._latest is None:
            raise ValueError("a jit function has no graph until it has been called")
        x = x._latest
    if isinstance(x, Function):
        traced = x._traced
        outputs, updates = list(traced.outputs), dict(zip(traced.updated, traced.updates, strict=True))
    else:
        outputs, updates = _values_in(x), {}
    roots = [*outputs, *updates, *updates.values()]
    listing = Listing(roots)
    lines = list(listing.block(roots))
    lines += [Line(f"update {listing.name(old)} = {listing.name(new)}") for old, new in updates.items()]
    lines += [Line(f"return {', '.join(map(listing.name, outputs))}")] * bool(outputs)
    text = "\n".join(with_origins(lines) if origins else [line.text for line in lines])
    if file == "str":
        return text
    print(text.encode(errors="backslashreplace").decode(), file=file)  # a name may hold a lone surrogate
    return None


def _values_in(x: Any) -> list[Value]:
    if isinstance(x, TensorVariable):
        return [x._value]
    if isinstance(x, Mapping | list | tuple):
        return [value for item in (x.values() if isinstance(x, Mapping) else x) for value in _values_in(item)]
    raise TypeError(f"debugprint takes variables, lists and dicts of them, or compiled functions, not {x!r}")
