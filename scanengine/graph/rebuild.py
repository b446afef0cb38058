"""Making a changed copy of a graph: the one mechanism under substitution and every pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from scanengine.graph.node import Node, Scalar, TensorType, Value
from scanengine.graph.origin import inherit
from scanengine.graph.sizes import Atom, Shape, Size, Substitution
from scanengine.graph.walk import ancestors

Rule = Callable[[Node], "Value | Sequence[Value | None] | None"]
"""Given a node whose operands are rebuilt already: its replacement, or None to keep it."""


class Rebuilder:
    """Visits each node once, operands first, enters loop bodies, and hands origins on.

    `values` and `atoms` are replaced as they stand. Values that `enter` refuses are kept whole.
    """

    keeps_scopes = False
    """Whether a rebuilt loop may have the old one's parameters, because the old one is dropped."""

    def __init__(
        self,
        rule: Rule | None = None,
        *,
        values: Mapping[Value, Value] | None = None,
        atoms: Mapping[Atom, Size] | None = None,
        enter: Callable[[Value], bool] | None = None,
    ) -> None:
        self._rule = rule
        self._enter = enter
        self._rebuilt: dict[Value, Value] = dict(values or {})
        self._substitute = Substitution(atoms or {}, self._leaf)

    def run(self, roots: Iterable[Value]) -> tuple[Value, ...]:
        """The rebuilt `roots`. Later runs share the work of earlier ones."""
        roots = tuple(roots)
        for node in ancestors(roots, self._is_pending):
            with inherit(node.origin):
                results = self.visit(node)
            for old, new in zip(node.outputs, results, strict=True):
                if new is not None:
                    self.bind(old, new)
        return self.values(roots)

    def run_inside(self, roots: Iterable[Value], enter: Callable[[Value], bool]) -> None:
        """`run`, on just what `enter` admits: a body whose parameters are bound, which must all be copied."""
        outer, self._enter = self._enter, enter
        self.run(roots)
        self._enter = outer

    def visit(self, node: Node) -> Sequence[Value | None]:
        """The new results of `node`. None stands for one that nothing reads."""
        rebuilt = node.op.rebuild(node, self)
        replacement = self._rule(rebuilt) if self._rule else None
        if replacement is None:
            return rebuilt.outputs
        return (replacement,) if isinstance(replacement, Value) else replacement

    def bind(self, old: Value, new: Value) -> None:
        if new.name is None and not new.shown:
            new.name = old.name
        self._rebuilt.setdefault(old, new)

    def value(self, old: Value) -> Value:
        return self._rebuilt.get(old, old)

    def values(self, old: Iterable[Value]) -> tuple[Value, ...]:
        old = tuple(old)
        return tuple(map(self._rebuilt.get, old, old))

    def sizes(self, old: Iterable[Size]) -> Shape:
        """`old` in terms of the rebuilt values, which must have been visited."""
        return self._substitute.shape(old)

    def type_of(self, old: Value) -> TensorType:
        """The type that a loop's parameter is to have."""
        return TensorType(old.dtype, self.sizes(old.shape))

    def _is_pending(self, value: Value) -> bool:
        return value not in self._rebuilt and (self._enter is None or self._enter(value))

    def _leaf(self, atom: Atom) -> Size:
        return self.value(atom.value).as_size() if isinstance(atom, Scalar) else atom.size


def rebuild(roots: Iterable[Value], rule: Rule) -> tuple[Value, ...]:
    """Apply `rule` once to every node under `roots`."""
    return Rebuilder(rule).run(roots)
