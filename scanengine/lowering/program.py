"""A lowered program: statements over buffers and integer variables, the same for every device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from scanengine.graph.origin import Origin
from scanengine.graph.sizes import Atom, Shape, Size, product, total
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.views import Buffer, Source, View


class Machine(NamedTuple):
    """What lowering must know of the device."""

    panel_bytes: int | None
    """If products in loops read packed weights, the width of one panel of columns."""
    needs_blas_layout: bool
    """Whether other products need one unit stride in each matrix."""
    has_vector_lookups: bool = True
    """Whether a kernel loses nothing by reading at indices that come from data."""


@dataclass(frozen=True, eq=False)
class Reserve:
    """Make sure that `buffer` has memory. With `keeps`, it is growing and its contents must survive."""

    buffer: Buffer
    keeps: bool = False


@dataclass(frozen=True, eq=False)
class Assign:
    variable: Atom
    value: Size


@dataclass(frozen=True, eq=False)
class Read:
    """Fetch an integer or boolean scalar from a buffer, for use as a size."""

    variable: Atom
    view: View


@dataclass(frozen=True, eq=False)
class MatmulCall:
    """``result = a @ b``. With `is_packed`, `b` is what `Pack` made, and has no batch axes."""

    a: View
    b: View
    result: View
    origin: Origin
    is_packed: bool = False
    is_hoisted: bool = False
    is_inline: bool = False
    """Whether it is so small that a step does it itself. The rows of `b` are then contiguous."""

    @property
    def shape(self) -> Shape:
        """``[..., rows, columns, depth]``"""
        return (*self.result.shape, self.a.shape[-1])

    @property
    def work(self) -> Size:
        return product(self.shape)


@dataclass(frozen=True, eq=False)
class Pack:
    """Copy a ``[k, n]`` matrix to ``[panels, k, width]``, padded with zeros: the order that tiles read."""

    matrix: View
    packed: Buffer
    origin: Origin


@dataclass(frozen=True, eq=False)
class AllreduceCall:
    """Replace a dense vector with its sum over the ranks. It is never in a loop or a branch."""

    view: View
    origin: Origin


@dataclass(frozen=True, eq=False)
class Fail:
    """End the call with a `Fault`."""

    check: Any
    facts: Shape


@dataclass(frozen=True, eq=False)
class If:
    condition: Size
    body: Sequence[Statement]


class Carried(NamedTuple):
    """Where a step finds a state, and where it leaves it for the next. Both are rows of one buffer."""

    before: View
    after: View
    period: int | None
    """The steps after which a row is used again. With 1, the two rows are the same."""
    is_kept: Size
    """Whether `after` is part of a history that is read once the loop is over."""


@dataclass(frozen=True, eq=False)
class Loop:
    """Run `body` for `count` values of `counter`, upwards or downwards. End early if `stop` is not 0."""

    counter: Atom
    count: Size
    body: Sequence[Statement]
    origin: Origin
    title: str
    reverse: bool = False
    stop: Size = 0
    scratch: Sequence[Buffer] = ()
    """The buffers whose contents no step passes on."""
    batch: Shape = ()
    """The leading axes of all the body's work, as far as batch items are independent along them.

    Axes of 1 are left out, and may come anywhere.
    """
    is_gradient: bool = False
    """Whether it may flush subnormal numbers to zero."""
    first: Size = 0
    """The least value of `counter`."""
    carried: Sequence[Carried] = ()
    stacked: Sequence[View] = ()
    """The row that a step fills, of each buffer that holds just one stacked result."""

    def position(self, done: Size) -> Size:
        """The counter's value after `done` steps."""
        return self.first + (self.count - 1 - done if self.reverse else done)


Statement: TypeAlias = Reserve | Assign | Read | Kernel | MatmulCall | Pack | AllreduceCall | Fail | If | Loop


class Program(NamedTuple):
    inputs: Sequence[Buffer]
    body: Sequence[Statement]
    results: Sequence[View]
    """Dense, and each in a buffer of its own."""


def flattened(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, at any depth, in the order written."""
    for statement in statements:
        yield statement
        if isinstance(statement, If | Loop):
            yield from flattened(statement.body)


def views_of(statement: Statement) -> Sequence[View]:
    match statement:
        case Read() | AllreduceCall():
            return [statement.view]
        case MatmulCall():
            return [statement.a, statement.b, statement.result]
        case Pack():
            return [statement.matrix, statement.packed.whole()]
    return []


def buffers_of(statement: Statement) -> Sequence[Buffer]:
    """The buffers that `statement` touches itself, its body aside."""
    if isinstance(statement, Kernel):
        return statement.buffers()
    return (
        [statement.buffer]
        if isinstance(statement, Reserve)
        else [view.buffer for view in views_of(statement)]
    )


def sizes_of(statement: Statement) -> Shape:
    """The sizes that `statement` reads itself, its body aside."""
    match statement:
        case Kernel():
            return statement.sizes()
        case Reserve():
            return statement.buffer.shape
        case Assign():
            return (statement.value,)
        case Fail():
            return statement.facts
        case If():
            return (statement.condition,)
        case Loop():
            return (statement.count, statement.stop, statement.first)
    return tuple(size for view in views_of(statement) for size in (view.offset, *view.shape, *view.strides))


def assigned_in(statements: Sequence[Statement]) -> list[Atom]:
    """The variables that `statements` set, at any depth, loops' counters aside."""
    return list(dict.fromkeys(x.variable for x in flattened(statements) if isinstance(x, Assign | Read)))


def written_in(statements: Sequence[Statement]) -> set[Source]:
    """The buffers that kernels and products write, at any depth."""
    everything = list(flattened(statements))
    stored = {store.access.source for x in everything if isinstance(x, Kernel) for store in x.stores}
    return stored | {x.result.source for x in everything if isinstance(x, MatmulCall)}


def is_float_work(statement: Statement) -> bool:
    """Whether `statement` counts in ``stats.launches``."""
    return isinstance(statement, MatmulCall) or (isinstance(statement, Kernel) and statement.is_float)


def work_of(statements: Sequence[Statement]) -> Size:
    """A rough count of the scalar operations in one pass through `statements`."""
    return total(each.work for each in flattened(statements) if isinstance(each, Kernel | MatmulCall))
