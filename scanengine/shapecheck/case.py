"""A failure with its numbers worked out: what the facts and the advice of a report are drawn from."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scanengine._locks import cached_property
from scanengine.graph.node import Scalar, Value
from scanengine.graph.origin import Origin
from scanengine.graph.printing import spell_size, spell_tuple
from scanengine.graph.sizes import Atom, Dim, Formula, Shape, Size, Substitution, as_atom, atoms
from scanengine.ops.annotations import Annotation
from scanengine.ops.leaves import Parameter
from scanengine.shapecheck.faults import Code, Failure, axes_in_question
from scanengine.shapecheck.lineage import lineage
from scanengine.shapecheck.provenance import Cause, Provenance
from scanengine.shapecheck.source import Expression, SourceSpan


class CitedOperand(NamedTuple):
    value: Value
    title: str
    """What the report calls it: its source if that is short, else its name or its position."""
    span: SourceSpan | None
    shape: Shape
    axis: int | None
    """The axis at fault."""
    causes: Sequence[Cause]

    @property
    def size(self) -> Size:
        assert self.axis is not None
        return self.shape[self.axis]


class Case:
    def __init__(self, failure: Failure, roots: Sequence[Value], origin: Origin) -> None:
        self.failure = failure
        self.origin = origin
        self.code = failure.obligation.code
        self.operation = failure.obligation.operation
        self.known = Substitution(failure.known)
        self.details = self.known.shape(failure.details)
        self.expression = Expression(origin)
        self._roots = [*roots, *failure.operands]
        self.provenance = Provenance(self._roots)

    @cached_property
    def operands(self) -> list[CitedOperand]:
        values, obligation = self.failure.operands, self.failure.obligation
        spans = self.expression.operands(self.operation, len(values))
        operands = []
        for at, (value, span) in enumerate(zip(values, spans, strict=True)):
            name = name_of(value)
            title = self.expression.quote(span) or (f"`{name}`" if name else f"operand {at + 1}")
            axes = axes_in_question(obligation, at, value)
            causes = [cause for axis in axes for cause in self.provenance.causes(value, axis)]
            axis = obligation.axes[at] if at < len(obligation.axes) else None
            operands.append(CitedOperand(value, title, span, self.known.shape(value.shape), axis, causes))
        return operands

    @cached_property
    def suspects(self) -> list[CitedOperand]:
        """The operands that have an axis at fault. Of more than two, those whose sizes clash."""
        suspects = [each for each in self.operands if each.axis is not None]
        clashing = [each for each in suspects if each.size != 1 and each.size in self.details]
        return clashing if len(suspects) > 2 and len(clashing) >= 2 else suspects

    def cause_of(self, operand: CitedOperand) -> Cause | None:
        """Where the size at fault came from."""
        direct = (cause for cause in operand.causes if cause.is_direct and operand.axis is not None)
        return next((cause for cause in direct if self.known(cause.size) == operand.size), None)

    def size(self, size: Size) -> str:
        """A number, arithmetic over named dims, or ``?``."""
        size = self.known(size)
        if (name := dim_name(size)) is not None:
            return name
        names = {atom: self._name(atom) for atom in atoms(size)}
        return "?" if None in names.values() else spell_size(size, lambda atom: str(names[atom]))

    def _name(self, atom: Atom) -> str | None:
        """A dim's name. One that has none, and that the report is about, is spelt ``x.shape[1]``."""
        if isinstance(atom, Dim) and atom.name:
            return atom.name
        is_at_fault = any(atom in atoms(size) for size in self.details)
        if not is_at_fault and self.code not in (Code.STATE, Code.UPDATE):
            return None
        if isinstance(atom, Scalar) and atom.value.name:
            return atom.value.name
        holders = (x for x in self._named if atom.size in x.shape)
        return next((f"{x.name}.shape[{x.shape.index(atom.size)}]" for x in holders), None)

    @cached_property
    def _named(self) -> list[Value]:
        # A row of a sequence comes last: it bears the name of the whole, whose axes are numbered otherwise.
        nodes = sorted(lineage(self._roots), key=lambda node: isinstance(node.op, Parameter))
        return [x for node in nodes for x in node.outputs if x.name]

    def shape(self, shape: Iterable[Size]) -> str:
        return spell_tuple(map(self.size, shape))

    def line(self, origin: Origin) -> str:
        """The place of `origin`, briefly where it is in the file at fault."""
        return self.line_at(origin.frame.filename, origin.frame.line)

    def line_at(self, filename: str, line: int) -> str:
        written, blamed = self.failure.origin.frame, self.origin.frame
        if (filename, line) == (written.filename, written.line):
            filename, line = blamed.filename, blamed.line
        return f"line {line}" if filename == blamed.filename else f"{os.path.basename(filename)}:{line}"


def name_of(value: Value) -> str | None:
    """The name of `value`, or of the value that it only annotates."""
    while value.name is None and type(value.op) is Annotation:
        value = value.inputs[0]
    return value.name


def dim_name(size: Size) -> str | None:
    """The name of `size`, if it is a named dim, or a broadcast of one with dims that have none."""
    atom = as_atom(size)
    members = atom.arguments if isinstance(atom, Formula) and atom.kind == "broadcast" else (size,)
    names = {each.name for each in map(as_atom, members) if isinstance(each, Dim) and each.name}
    return names.pop() if len(names) == 1 else None
