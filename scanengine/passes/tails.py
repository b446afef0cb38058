"""How many of a loop's last rows hold some positions of its history, however many steps it runs."""

from __future__ import annotations

from scanengine.graph.node import Scalar, Value
from scanengine.graph.sizes import (
    Formula,
    Size,
    Substitution,
    as_atom,
    bounds,
    leaves,
    product,
    terms_of,
    total,
)
from scanengine.ops.leaves import Input
from scanengine.ops.scan import Scan
from scanengine.ops.slices import Span

_MAX_ROWS = 1 << 16
_MAX_ROWS_IF_STOPPING = 1 << 10
"""These are set aside before it is known how few steps will run."""
_MAX_SPLITS = 8
_LONG, _SHORT = 10**6, 3


def tail_length(history: Value, span: Span) -> Size | None:
    """A size that is known before the loop. None if there is none, or if it is most of the history."""
    loop, steps = history.op, history.shape[0]
    assert isinstance(loop, Scan)
    if not isinstance(span.step, int):
        return None
    depth = steps - span.start - (span.length - 1) * min(span.step, 0)
    limit = _MAX_ROWS if loop.stop is None else _MAX_ROWS_IF_STOPPING
    most = _most_rows(depth, steps)
    if most <= 1 or most <= min(limit, bounds(steps)[1] / 2):
        return max(int(most), 1)
    return depth if loop.stop is None and _is_short(depth, steps) else None


def _is_short(depth: Size, steps: Size) -> bool:
    """Whether `depth`, as for ``hs[-k:]``, comes from arguments, and stays small when the loop is long."""
    long = set(leaves([steps]))
    others = set(leaves([depth])) - long
    if not all(isinstance(leaf, Scalar) and isinstance(leaf.value.op, Input) for leaf in others):
        return False
    example = Substitution({}, lambda leaf: _LONG if leaf in long else _SHORT)
    return 0 < 4 * example.number(depth) <= example.number(steps)


def _most_rows(depth: Size, steps: Size) -> float:
    # An index that may be negative adds a product to its position, which only brings it nearer the end.
    terms = [(len(atoms), factor * product(a.size for a in atoms)) for atoms, factor in terms_of(depth)]
    depth = total(term for degree, term in terms if degree < 2 or bounds(term)[1] > 0)
    cases = [Substitution({})]
    if isinstance(atom := as_atom(steps), Formula) and atom.kind == "max":
        cases = [Substitution({atom: each}) for each in atom.arguments]
    return max(min(_upper_bound(case(depth), _MAX_SPLITS), bounds(case(steps))[1]) for case in cases)


def _upper_bound(size: Size, splits: int) -> float:
    """Tighter than `bounds`, since it lets the arguments of `min` and `max` cancel against other terms."""
    plain = bounds(size)[1]
    terms = [(atoms[0], factor) for atoms, factor in terms_of(size) if len(atoms) == 1 and splits]
    formulas = [(atom, factor) for atom, factor in terms if isinstance(atom, Formula)]
    choices = [(atom, factor) for atom, factor in formulas if atom.kind in ("min", "max")]
    for atom, factor in choices:
        if (atom.kind == "max") == (factor > 0):  # it is one of its arguments, but which is unknown
            cases = (Substitution({atom: each})(size) for each in atom.arguments)
            return min(plain, max(_upper_bound(case, splits - 1) for case in cases))
    for atom, factor in formulas:
        if atom.kind == "floor_divide" and factor > 0 and isinstance(by := atom.arguments[1], int) and by > 0:
            scaled = by * (size - factor * atom.size) + factor * atom.arguments[0]
            return min(plain, _upper_bound(scaled, splits - 1) / by)
    if not choices:
        return plain
    atom, factor = choices[-1]  # either argument in its place can only make the size larger
    return min(plain, *(_upper_bound(size + factor * (x - atom.size), splits - 1) for x in atom.arguments))
