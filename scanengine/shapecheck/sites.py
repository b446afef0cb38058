"""An obligation in its place: the loops and branches that decide whether it is reached."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from scanengine._locks import cached_property
from scanengine.graph.dtypes import INTEGERS
from scanengine.graph.node import Node, Value, scalars_in
from scanengine.graph.sizes import Atom, Shape, Size, Substitution
from scanengine.ops.annotations import Require
from scanengine.ops.predicates import Predicate
from scanengine.ops.scan import Scan
from scanengine.shapecheck.faults import Failure, LoopTitle, Obligation, StepTaken, loop_title


class LoopPosition(NamedTuple):
    """Where one loop stands, in the language of sizes."""

    title: LoopTitle
    step: Size
    length: Size
    integers: tuple[tuple[str, Size], ...]

    def read(self, known: Substitution) -> StepTaken:
        def number(size: Size) -> int | None:
            result = known(size)
            return result if isinstance(result, int) else None

        integers = tuple((name, n) for name, size in self.integers if (n := number(size)) is not None)
        return StepTaken(self.title, number(self.step), number(self.length), integers)


def clock_of(loop: Scan) -> LoopPosition:
    arguments = [
        *(
            (sequence.row.name or f"sequence {at}", sequence.row)
            for at, sequence in enumerate(loop.sequences)
        ),
        *((carry.current.name or f"state {at}", carry.current) for at, carry in enumerate(loop.carries)),
    ]
    integers = tuple(
        (name, x.as_size()) for name, x in arguments if not x.ndim and x.dtype in INTEGERS and x.dtype != "u8"
    )
    position = loop.step.as_size()
    step = loop.length - 1 - position if loop.reverse else position
    return LoopPosition(loop_title(loop.name, loop.step), step, loop.length, integers)


def returned_by(loop: Scan) -> list[Value]:
    """The results of the step as it was written, without what is only saved for the gradient."""
    stacked = (stack.value for stack in loop.stacks if not stack.is_residual)
    return [*(carry.next for carry in loop.carries), *stacked, *filter(None, [loop.stop])]


@dataclass(frozen=True, eq=False)
class CheckSite:
    node: Node
    """A `Require` node."""
    enclosing: tuple[Scan, ...]
    """The loops whose steps hold its operands, outermost first."""
    predicates: tuple[Predicate, ...]
    """The branches that it lies in: at the top level, then in each loop that it must be checked in."""
    serial: int
    """Its place among the checks of its block."""
    clocks: tuple[LoopPosition, ...]

    @property
    def obligation(self) -> Obligation:
        assert isinstance(self.node.op, Require)
        obligation: Obligation = self.node.op.obligation
        return obligation

    @property
    def broken(self) -> Size:
        return self.node.sizes[0]

    @property
    def loops(self) -> tuple[Scan, ...]:
        """The loops that it must be checked in. The steps of any others all give one verdict."""
        return self.enclosing[: len(self.predicates) - 1]

    @cached_property
    def deciders(self) -> tuple[Value, ...]:
        """The values on which its verdict, or its being reached, depends."""
        branches = (x for predicate in self.predicates for x in predicate.operands)
        return (*scalars_in([self.broken]), *branches, *(loop.step for loop in self.loops))

    @property
    def quoted(self) -> Shape:
        """The sizes that its report quotes, apart from the history of its operands."""
        shapes = (size for operand in self.node.inputs[1:] for size in operand.shape)
        times = (size for clock in self.clocks for size in (clock.step, clock.length))
        return (
            *self.node.sizes[1:],
            *shapes,
            *times,
            *(n for clock in self.clocks for _, n in clock.integers),
        )

    def failure(self, phase: str, known: dict[Atom, int]) -> Failure:
        # Work that is the same at every step has left its loop, so some loops have no clock.
        clocks, loops = list(self.clocks), []
        for title in self.obligation.loops:
            is_timed = bool(clocks) and clocks[0].title == title
            loops.append(clocks.pop(0).read(Substitution(known)) if is_timed else StepTaken(title))
        loops += [clock.read(Substitution(known)) for clock in clocks]
        node = self.node
        return Failure(
            self.obligation, node.inputs[1:], node.sizes[1:], node.origin, phase, known, tuple(loops)
        )
