"""Which values differ between members, and what each has become."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from scanengine.graph.dtypes import BOOL, INDEX
from scanengine.graph.node import Scalar, Value, scalars_in
from scanengine.graph.rebuild import Rebuilder
from scanengine.graph.sizes import Atom, Formula, Size, definition, formulas_in, terms_of
from scanengine.graph.walk import reachable, reversed_edges
from scanengine.ops.elementwise import add, cast, elementwise, multiply, where
from scanengine.ops.leaves import from_size, iota
from scanengine.ops.movement import reshape
from scanengine.ops.reduce import reduce
from scanengine.ops.scan import Scan


class Unbatchable(Exception):
    """The loop over the members must stay. The message says why."""


def is_token(x: Value) -> bool:
    """See Note [Guards] in ``ops/control.py``. It has no contents, so the members share it."""
    return x.type == (BOOL, (0,))


def any_of(mask: Value) -> Value:
    return reshape(reduce("max", mask, [0]), ())


def per_member(x: Value, ndim: int) -> Value:
    """A vector over the members, with further axes of 1."""
    return reshape(x, (*x.shape, *[1] * (ndim - x.ndim)))


def pace_of(loop: Scan) -> tuple[Value, ...]:
    """The values that decide how many steps run."""
    return (*scalars_in([loop.length]), *filter(None, [loop.stop]))


def _varying(batch: Scan) -> set[Value]:
    """Unlike a value's scopes, this sees through the parameters of inner loops."""
    sources: dict[Value, Sequence[Value]] = {}
    pending = list(batch.nodes)
    while pending:
        node = pending.pop()
        if not isinstance(loop := node.op, Scan):
            sources.update(dict.fromkeys(node.outputs, node.operands))
            continue
        pending += loop.nodes
        finals, stacked, steps = loop.results(node)
        sources[steps] = pace = pace_of(loop)
        sources |= {row: [source] for row, source in loop.sequences}
        sources |= {x: (stack.value, *pace) for x, stack in zip(stacked, loop.stacks, strict=True)}
        for final, (current, initial, following) in zip(finals, loop.carries, strict=True):
            sources |= {final: [current], current: (initial, following, *pace, *scalars_in(current.shape))}
    edges = {x: read for x, read in sources.items() if not is_token(x)}
    return reachable([batch.step, *(sequence.row for sequence in batch.sequences)], reversed_edges(edges))


_FORMULAS: dict[str, Callable[..., Value]] = {
    "min": lambda *xs: elementwise("minimum", *xs),
    "max": lambda *xs: elementwise("maximum", *xs),
    "floor_divide": lambda *xs: elementwise("floor_divide", *xs),
    "less": lambda *xs: elementwise("less", *xs),
    "differ": lambda *xs: elementwise("not_equal", *xs),
    "select": lambda *xs: where(cast(xs[0], BOOL), *xs[1:]),
}


class Members(Rebuilder):
    """A value that varies gains a first axis over the members. Any other is rebuilt as it is."""

    def __init__(self, batch: Scan) -> None:
        values = {batch.step: iota(batch.length), **dict(batch.sequences)}
        super().__init__(values=values | {c.current: c.initial for c in batch.carries}, enter=batch.encloses)
        self.count = batch.length
        self.varying = _varying(batch)
        self._formulas: dict[Atom, Value] = {}

    def has(self, old: Value) -> bool:
        """Whether `old` has been batched yet, or needs no batching."""
        return not self._is_pending(old)

    def differ_in(self, sizes: Iterable[Size]) -> bool:
        return not self.varying.isdisjoint(scalars_in(sizes))

    def rows(self, old: Value) -> Value:
        """`old` as a batching rule takes it."""
        new = self.value(old)
        return new if old in self.varying else reshape(new, (1, *new.shape))

    def numbers(self, size: Size) -> Value:
        """`size` as a vector over the members, or of one element if they share it."""
        if not self.differ_in([size]):
            return reshape(from_size(self.sizes([size])[0]), [1])
        for formula in formulas_in([size], self._is_settled):
            self._formulas[formula] = self._formula(formula)
        total = self.numbers(0)
        for monomial, factor in terms_of(size):
            term = self.numbers(factor)
            for atom in monomial:
                term = multiply(term, self._atom(atom))
            total = add(total, term)
        return total

    def _formula(self, formula: Formula) -> Value:
        if (simpler := definition(formula)) is not None:
            return self.numbers(simpler)
        return cast(_FORMULAS[formula.kind](*map(self.numbers, formula.arguments)), INDEX)

    def _is_settled(self, atom: Atom) -> bool:
        return atom in self._formulas or not self.differ_in([atom.size])

    def _atom(self, atom: Atom) -> Value:
        if not self.differ_in([atom.size]):
            return self.numbers(atom.size)
        return cast(self.rows(atom.value), INDEX) if isinstance(atom, Scalar) else self._formulas[atom]

    def truth(self, condition: Value | Size) -> Value:
        return self.rows(condition) if isinstance(condition, Value) else cast(self.numbers(condition), BOOL)
