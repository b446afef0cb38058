"""Kernels whose axes are being given to the dimensions of a mesh, and the statements that hold them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from scanengine.graph.sizes import Atom, Size
from scanengine.lowering.kernel import Access, Kernel, Load
from scanengine.lowering.program import If, Loop, Statement, flattened
from scanengine.lowering.views import Buffer


class Purpose(Enum):
    WORK = auto()
    ATOMIC_ADD = auto()
    PRODUCT = auto()
    """Its axes are ``[..., rows, columns, depth]``."""
    RESIDENT_PRODUCT = auto()
    """One whose weights stay on chip. Its axes are ``[..., rows, groups, units, depth]``."""
    FILL = auto()
    """A copy that is needed only if its target is on chip."""
    WRITE_BACK = auto()
    """A copy that is needed only if its source is nowhere but on chip."""


@dataclass(frozen=True, eq=False)
class StepKernel(Kernel):
    purpose: Purpose = Purpose.WORK
    mapped: Mapping[int, int] = field(default_factory=dict)
    """The axis that each of some dimensions has. Along any other, every thread has all the work to do."""
    variable: Atom | None = None
    """The one of the program's that takes the value of the first instruction."""

    @staticmethod
    def of(kernel: Kernel, purpose: Purpose = Purpose.WORK) -> StepKernel:
        return StepKernel(
            kernel.shape, kernel.kinds, kernel.instructions, kernel.stores, kernel.origins, purpose
        )

    def loads(self) -> list[Access]:
        accesses = (each.access for each in self.instructions if isinstance(each, Load))
        return [access for access in accesses if isinstance(access.source, Buffer)]

    def split(self, axis: int, outer: Size, inner: Size) -> StepKernel:
        """With `axis` as two. It must not be mapped."""

        def in_two(access: Access) -> Access:
            before, after = access.strides[:axis], access.strides[axis:]
            return replace(access, strides=(*before, inner * after[0], *after))

        return replace(
            self.with_accesses(in_two),
            shape=(*self.shape[:axis], outer, inner, *self.shape[axis + 1 :]),
            kinds=(*self.kinds[: axis + 1], *self.kinds[axis:]),
            mapped={dimension: at + (at > axis) for dimension, at in self.mapped.items()},
        )


def kernels_in(statements: Sequence[Statement]) -> list[StepKernel]:
    return [each for each in flattened(statements) if isinstance(each, StepKernel)]


def rebuilt(
    statements: Sequence[Statement], change: Callable[[Statement], Sequence[Statement]]
) -> list[Statement]:
    """With what `change` gives in place of each statement. It sees a loop or a branch after its body."""
    bodies = (replace(x, body=rebuilt(x.body, change)) if isinstance(x, If | Loop) else x for x in statements)
    return [new for statement in bodies for new in change(statement)]


def with_kernels(
    statements: Sequence[Statement], change: Callable[[StepKernel], StepKernel]
) -> list[Statement]:
    return rebuilt(statements, lambda each: [change(each) if isinstance(each, StepKernel) else each])


def with_trips(
    statements: Sequence[Statement], count: Callable[[Size], Size], trips: Size = 1
) -> Iterator[tuple[Statement, Size]]:
    """Every statement, and how often it runs if each loop takes `count` of its length in steps."""
    for statement in statements:
        yield statement, trips
        if isinstance(statement, If | Loop):
            steps = count(statement.count) if isinstance(statement, Loop) else 1
            yield from with_trips(statement.body, count, trips * steps)
