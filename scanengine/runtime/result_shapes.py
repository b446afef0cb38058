"""The shapes of a function's results, in another library's symbolic integers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from scanengine.graph.node import scalars_in
from scanengine.graph.sizes import Atom, Size, as_atom, formulas_in, terms_of
from scanengine.runtime.function import Function

_PLAIN_FORMULAS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "floor_divide": lambda a, b: a // b if b != 0 else 0,
    "less": lambda a, b: 1 if a < b else 0,
    "differ": lambda a, b: 1 if a != b else 0,
    "select": lambda condition, a, b: a if condition != 0 else b,
    "stretched": lambda a, b: 1 if a == 1 and b != 1 else 0,
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
}


def result_shapes(
    function: Function, shapes: Sequence[Sequence[Any]], unknown: Callable[[], Any]
) -> list[list[Any]]:
    """From the `shapes` of the inputs. `unknown` makes a size that depends on their values."""
    traced = function._traced
    known: dict[Atom, Any] = {
        atom: given
        for x, shape in zip(traced.inputs, shapes, strict=True)
        for size, given in zip(x.shape, shape, strict=True)
        if (atom := as_atom(size))
    }

    def evaluate(size: Size) -> Any:
        return sum(factor * math.prod(known[atom] for atom in atoms) for atoms, factor in terms_of(size))

    sizes = dict.fromkeys(size for y in traced.outputs for size in y.shape)
    for formula in formulas_in(size for size in sizes if not scalars_in([size])):
        known[formula] = _PLAIN_FORMULAS[formula.kind](*map(evaluate, formula.arguments))
    found = {size: unknown() if scalars_in([size]) else evaluate(size) for size in sizes}
    return [[found[size] for size in y.shape] for y in traced.outputs]
