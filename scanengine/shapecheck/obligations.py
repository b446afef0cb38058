"""How an operation states what it demands of its operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from scanengine._config import config
from scanengine.graph import sizes as algebra
from scanengine.graph.node import Value, apply
from scanengine.graph.origin import current_origin
from scanengine.graph.sizes import Shape, Size, differ, less
from scanengine.graph.tracing import traced_loops
from scanengine.ops.annotations import Require, mention
from scanengine.ops.elementwise import elementwise, where
from scanengine.ops.gather import gather
from scanengine.ops.leaves import from_size, iota
from scanengine.ops.movement import reshape, stretch
from scanengine.ops.reduce import reduce
from scanengine.shapecheck.case import dim_name
from scanengine.shapecheck.faults import ACCESSES, Code, Failure, Obligation, StepTaken, loop_title
from scanengine.shapecheck.report import error_for

Axes = Sequence[int | None]

_EQUATIONS = (
    Code.BROADCAST,
    Code.INNER_SIZES,
    Code.JOIN,
    Code.STATE,
    Code.UPDATE,
    Code.FIT,
    Code.SEQUENCE_LENGTHS,
)
"""The kinds that equate two sizes in passing. `specify_shape` does so on purpose, and may rename a dim."""


def _are_named_apart(a: Size, b: Size) -> bool:
    names = {dim_name(a), dim_name(b)}
    return len(names) == 2 and None not in names


class Checks:
    """The obligations of one operation as written. One that is broken already raises at once.

    State them, build the result from primitives, and pass it through `attach`.
    """

    def __init__(self, operation: str, *operands: Value) -> None:
        self.operation = operation
        self.operands = operands
        self.hint = ""
        self._open: list[tuple[Obligation, Shape]] = []
        self._mentioned: list[Value] = []

    def forbid(
        self,
        broken: Size,
        code: Code,
        details: Shape = (),
        axes: Axes = (),
        *,
        only_if_strict: bool = False,
    ) -> None:
        """Demand that `broken` be 0."""
        loops = traced_loops()
        if broken == 0 or (code in ACCESSES and any(loop.length == 0 for loop in loops)):
            return
        if code in _EQUATIONS and len(details) == 2 and _are_named_apart(*details):
            self.forbid(1, Code.NAMES_DIFFER, details, axes, only_if_strict=True)
        titles = tuple(loop_title(loop.name, loop.step) for loop in loops)
        only_if_strict = only_if_strict and not config.strict_dims
        obligation = Obligation(code, self.operation, tuple(axes), titles, only_if_strict, self.hint)
        if isinstance(broken, int) and not only_if_strict:
            every_step = tuple(map(StepTaken, titles))
            raise error_for(Failure(obligation, self.operands, details, current_origin(), loops=every_step))
        if code in ACCESSES:
            broken = broken * algebra.product(less(0, loop.length) for loop in loops)
        self._open.append((obligation, (broken, *details)))

    def refuse(self, code: Code, details: Shape = (), axes: Axes = ()) -> NoReturn:
        self.forbid(1, code, details, axes)
        raise AssertionError("a broken obligation raises")

    def equal(self, a: Size, b: Size, code: Code, axes: Axes = ()) -> None:
        self.forbid(differ(a, b), code, (a, b), axes)

    def same_shape(self, a: Shape, b: Shape, code: Code) -> None:
        if len(a) != len(b):
            self.refuse(code)
        for axis, (m, n) in enumerate(zip(a, b, strict=True)):
            self.equal(m, n, code, [axis] * len(self.operands))

    def size_from(self, scalar: Value) -> Size:
        """An integer scalar as a size. The checks behind the scalar stay part of the program."""
        self.mention(scalar)
        return scalar.as_size()

    def mention(self, *values: Value) -> None:
        self._mentioned += values

    def broadcast(self, values: Sequence[Value], *, skip_last: int = 0) -> list[Value]:
        """`values` at one rank, with every axis that may be 1 only at run time stretched.

        Axes of a literal 1 are left to the op. So are the last `skip_last`, which are not checked.
        """
        ndim = max(x.ndim for x in values)
        shapes = [(1,) * (ndim - x.ndim) + x.shape for x in values]
        common = [self._broadcast_axis(values, axis - ndim) for axis in range(ndim - skip_last)]
        targets = [
            (
                *(1 if own == 1 else size for own, size in zip(shape, common, strict=False)),
                *shape[len(common) :],
            )
            for shape in shapes
        ]
        return [stretch(x, target) for x, target in zip(values, targets, strict=True)]

    def _broadcast_axis(self, values: Sequence[Value], from_end: int) -> Size:
        axes = [x.ndim + from_end if x.ndim >= -from_end else None for x in self.operands]
        size: Size = 1
        for x in values:
            other = x.shape[from_end] if x.ndim >= -from_end else 1
            if other == size or other == 1:
                continue
            if not (algebra.covers(size, other) or algebra.covers(other, size)):
                clash = differ(size, other) * differ(size, 1) * differ(other, 1)
                self.forbid(clash, Code.BROADCAST, (size, other), axes)
            size = algebra.broadcast(size, other)
        return size

    def fit(self, x: Value, shape: Shape) -> Value:
        """`x` broadcast to exactly `shape`."""
        if x.ndim > len(shape):
            self.refuse(Code.FIT)
        for from_end in range(-x.ndim, 0):
            given, wanted = x.shape[from_end], shape[from_end]
            axes = [y.ndim + from_end if y.ndim >= -from_end else None for y in self.operands]
            self.forbid(differ(given, wanted) * differ(given, 1), Code.FIT, (given, wanted), axes)
        return stretch(x, shape)

    def in_range(self, index: Value, size: Size, axis: int, *, from_end: bool = True) -> None:
        """Demand that every element of `index`, an int64 value, lie in ``[-size, size)``.

        Without `from_end`, none may be negative.
        """
        least = -size if from_end else 0
        if not index.ndim:
            at = index.as_size()
            self.forbid(less(at, least) + less(size - 1, at), Code.INDEX, (at, size), [axis])
            return
        count = algebra.product(index.shape)
        flat = reshape(index, [count])
        is_bad = elementwise(
            "or",
            elementwise("less", flat, from_size(least)),
            elementwise("less_equal", from_size(size), flat),
        )
        first = reshape(reduce("min", where(is_bad, iota(count), from_size(count)), [0]), ())
        details = (gather(flat, 0, [first]).as_size(), size, first.as_size(), *index.shape)
        self.forbid(less(first.as_size(), count), Code.INDEX, details, [axis])

    def attach(self, result: Value) -> Value:
        for obligation, sizes in self._open:
            result = apply(Require(obligation), [result, *self.operands], sizes)
        return mention(result, self._mentioned)
