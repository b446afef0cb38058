"""The kinds of shape fault, and the record of one that has happened."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from scanengine.graph.node import Value
from scanengine.graph.origin import Origin
from scanengine.graph.sizes import Atom, Shape
from scanengine.graph.tracing import MEMBERS


class Code(Enum):
    """Each kind's number. The comment names the details that its obligations carry."""

    BROADCAST = "S001"  # the two sizes
    INNER_SIZES = "S002"  # the two sizes
    RANK = "S003"  # the rank wanted, if just one would do
    INDEX = "S004"  # the index, the axis's size, and for an array of indices the flat position and its shape
    RESHAPE = "S005"  # the shape asked for
    JOIN = "S006"  # the two sizes
    STATE = "S007"  # the two sizes; none if the ranks differ
    TAPS = "S008"  # the rows given, the rows needed
    N_STEPS = "S009"  # n_steps, and the steps that the sequence allows unless n_steps is negative
    ARGUMENT = "S010"  # the size given, the size declared; none if the ranks differ
    UPDATE = "S011"  # the two sizes; none if the ranks differ
    EMPTY_REDUCTION = "S012"  # none
    BAD_SIZE = "S013"  # the size or step
    SPECIFIED = "S014"  # the size found, the size demanded
    OUTPUT_VARIES = "S015"  # the size at this step, the size at the first
    FIT = "S016"  # the size given, the size to fill
    SEQUENCE_LENGTHS = "S017"  # the two lengths
    NAMES_DIFFER = "S018"  # the two dims
    TOO_MANY_INDICES = "S019"  # none
    OVERFLOW = "S020"  # the integer, and the least and the most that the dtype takes
    DRAW = "S021"  # none
    MEMBERS = "S022"  # the two lengths
    MAX_STEPS = "S023"  # max_steps
    TOO_FEW = "S024"  # the elements asked for, the elements that there are
    NOT_FINITE = "F001"  # 1 for an infinity, 2 for a NaN


ACCESSES = (Code.INDEX, Code.EMPTY_REDUCTION, Code.OVERFLOW, Code.DRAW, Code.MAX_STEPS)
"""Faults that count only where they are reached. The ops behind them are safe to run regardless."""

LoopTitle = tuple[str | None, str, int, int]
"""A loop's name; the file and line of the call that made it; and that call's depth in the stack."""


def loop_title(name: str | None, step: Value) -> LoopTitle:
    origin = step.node.origin
    return name, origin.frame.filename, origin.frame.line, len(origin.calls)


@dataclass(frozen=True, eq=False)
class Obligation:
    """What a `Require` node demands, in the words of its report."""

    code: Code
    operation: str
    axes: tuple[int | None, ...] = ()
    """For each operand, the axis at fault."""
    loops: tuple[LoopTitle, ...] = ()
    """The loops that it was written in, outermost first."""
    only_if_strict: bool = False
    """Whether it holds only under ``strict_dims``."""
    hint: str = ""
    """Its maker's advice."""


def axes_in_question(obligation: Obligation, position: int, operand: Value) -> Sequence[int]:
    """The axes of one operand whose history a report tells: the one at fault, or all if none is."""
    if not obligation.axes:
        return range(operand.ndim)
    return [axis for axis in obligation.axes[position : position + 1] if axis is not None]


class StepTaken(NamedTuple):
    """Where one loop stood."""

    title: LoopTitle
    step: int | None = None
    """None where every step fails alike."""
    length: int | None = None
    integers: tuple[tuple[str, int], ...] = ()
    """The step's integer scalar arguments, by name."""

    @property
    def is_batch(self) -> bool:
        return self.title[0] == MEMBERS

    @property
    def unit(self) -> str:
        return "member" if self.is_batch else "step"


@dataclass(frozen=True)
class Failure:
    """A broken obligation, with all that is known about it."""

    obligation: Obligation
    operands: tuple[Value, ...]
    details: Shape
    origin: Origin
    phase: str = "build"
    known: dict[Atom, int] = field(default_factory=dict)
    """The values of the dims and scalars that sizes are made of, as far as they are known."""
    loops: tuple[StepTaken, ...] = ()
    """The loops that it was written in, outermost first."""

    @property
    def steps(self) -> tuple[int, ...]:
        """Down to the innermost loop whose steps differ. An outer loop whose steps do not is at its first."""
        return _positions([loop for loop in self.loops if not loop.is_batch])

    @property
    def members(self) -> tuple[int, ...]:
        """The same for each `vmap`."""
        return _positions([loop for loop in self.loops if loop.is_batch])


def _positions(loops: Sequence[StepTaken]) -> tuple[int, ...]:
    depth = max((at + 1 for at, loop in enumerate(loops) if loop.step is not None), default=0)
    return tuple(loop.step or 0 for loop in loops[:depth])
