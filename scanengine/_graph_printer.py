"""A graph as text: one line for each node that computes something, with the steps of loops indented."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from scanengine.graph.node import Node, Scalar, Value
from scanengine.graph.printing import spell_size
from scanengine.graph.sizes import Atom, Dim, Size, Substitution
from scanengine.graph.walk import block, reachable
from scanengine.ops.annotations import Annotation, inputs_read
from scanengine.ops.dataflow import needs
from scanengine.ops.leaves import Constant, FromSize, Input, Parameter
from scanengine.ops.movement import Assume, Reshape
from scanengine.ops.scan import Scan
from scanengine.ops.slices import SetSlice, Slice, window_of

_MAX_ALIGNED = 72


class Line(NamedTuple):
    text: str
    node: Node | None = None


class Listing:
    """Names values on first sight. Annotations, and loops' results that nothing reads, are left out."""

    def __init__(self, roots: Sequence[Value], known: Substitution | None = None) -> None:
        self._known = known or Substitution({})
        self._live = reachable(roots, needs(roots))
        self._names: dict[Value | Atom, str] = {}
        self._uses: Counter[str] = Counter()
        self._aliases: dict[Value, str] = {}
        for value in sorted(self._live, key=lambda x: (x.node.serial, x.index)):
            if value.name:
                self._aliases.setdefault(_computed(value), value.name)

    def name(self, value: Value) -> str:
        value = _computed(value)
        if isinstance(value.op, Constant) and not value.ndim:
            return str(value.op.array)
        if value not in self._names:
            self._names[value] = self._fresh(self._aliases.get(value) or value.name or "%")
        return self._names[value]

    def size(self, size: Size) -> str:
        return spell_size(self._known(size), self._leaf)

    def block(self, roots: Sequence[Value], nodes: Sequence[Node] | None = None) -> Iterator[Line]:
        for node in block(roots, None) if nodes is None else nodes:
            if self._live.isdisjoint(node.outputs) or _computed(node.outputs[0]).node is not node:
                continue
            if isinstance(node.op, Scan):
                yield from self._loop(node, node.op)
            elif not isinstance(node.op, Constant) or node.outputs[0].ndim:
                meaning = self._meaning(node)
                yield Line(f"{', '.join(map(self._declare, node.outputs))} = {meaning}", node)

    def step(self, loop: Scan) -> Iterator[Line]:
        if any(loop.step in node.operands for node in loop.nodes if node.outputs[0] in self._live):
            yield Line(f"{self._declare(loop.step)} = step")
        for row, source in loop.sequences:
            if row in self._live:
                yield Line(f"{self._declare(row)} = row of {self.name(source)}")
        carries = [carry for carry in loop.carries if carry.current in self._live]
        for carry in carries:
            yield Line(f"{self._declare(carry.current)} = state, at first {self.name(carry.initial)}")
        yield from self.block(loop.step_results(), loop.nodes)
        for carry in carries:
            yield Line(f"next {self.name(carry.current)} = {self.name(carry.next)}")
        if loop.stop is not None:
            yield Line(f"until {self.name(loop.stop)}")

    def _loop(self, node: Node, loop: Scan) -> Iterator[Line]:
        limit = "at most " * (loop.stop is not None)
        yield Line(
            f"{loop.label}, {limit}{self.size(loop.length)} steps{', in reverse' * loop.reverse}:", node
        )
        yield from (Line(f"    {text}", inner) for text, inner in self.step(loop))
        meanings = [
            *(
                f"last {self.name(carry.current)}" if carry.current in self._live else ""
                for carry in loop.carries
            ),
            *(
                f"every {self.name(stack.value)}" if stack.value in self._live else ""
                for stack in loop.stacks
            ),
            "steps run",
        ]
        *arrays, steps = zip(node.outputs, meanings, strict=True)
        for result, meaning in (steps, *arrays):
            if result in self._live:
                yield Line(f"{self._declare(result)} = {meaning}")

    def _declare(self, value: Value) -> str:
        return f"{self.name(value)}: {value.dtype}[{', '.join(map(self.size, value.shape))}]"

    def _meaning(self, node: Node) -> str:
        operands = [self.name(x) for x in inputs_read(node)]
        match node.op:
            case Input(_, storage):
                return "input" if storage is None else "shared"
            case Parameter():
                return "argument of the step"
            case FromSize():
                return self.size(node.sizes[0])
            case Slice() | SetSlice():
                starts = ", ".join(self.size(span.start) for span in window_of(node))
                operands.append(f"from [{starts}]")
        return f"{node.op.label}({', '.join(operands)})" if operands else node.op.label

    def _leaf(self, atom: Atom) -> str:
        if isinstance(atom, Scalar):
            return self.name(atom.value)
        if atom not in self._names:
            self._names[atom] = atom.name if isinstance(atom, Dim) and atom.name else self._fresh("?")
        return self._names[atom]

    def _fresh(self, stem: str) -> str:
        self._uses[stem] += 1
        count = self._uses[stem]
        return f"{stem}{count}" if stem in ("%", "?") else stem if count == 1 else f"{stem}.{count}"


def _computed(value: Value) -> Value:
    """The value that `value` merely passes on, or the number that it only gives axes to."""
    while isinstance(value.op, Assume) or (isinstance(value.op, Annotation) and value.op.is_note):
        value = value.inputs[0]
    if (
        isinstance(value.op, Reshape)
        and isinstance(value.inputs[0].op, Constant)
        and not value.inputs[0].ndim
    ):
        return value.inputs[0]
    return value


def with_origins(lines: Sequence[Line], marked: Collection[Node] | None = None) -> list[str]:
    """The lines, each followed by the place where it was written. `marked` ones begin with an arrow."""
    width = min(max((len(line.text) for line in lines), default=0), _MAX_ALIGNED)
    result = []
    for text, node in lines:
        arrow = "" if marked is None else "--> " if node in marked else "    "
        place = f"  # {node.origin.where()}{', backward' * node.origin.backward}" if node else ""
        result.append(f"{arrow}{text:<{width}}{place}".rstrip())
    return result


def as_text(roots: Sequence[Value]) -> str:
    """The whole graph that computes `roots`."""
    listing = Listing(roots)
    lines = list(listing.block(roots))
    return "\n".join(with_origins([*lines, Line(f"return {', '.join(map(listing.name, roots))}")]))
