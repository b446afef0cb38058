"""States and their taps, as carries."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from scanengine.graph.dtypes import DType
from scanengine.graph.node import Value
from scanengine.graph.sizes import Shape
from scanengine.loops.protocol import Tapped
from scanengine.ops.elementwise import elementwise, where
from scanengine.ops.gather import gather, scatter, take_row
from scanengine.ops.leaves import Parameter, constant, parameter
from scanengine.ops.movement import assume
from scanengine.ops.scan import Carry
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.lineage import mark_source
from scanengine.shapecheck.obligations import Checks
from scanengine.shapecheck.promotion import promotion_note
from scanengine.tensor._convert import common_dtype, converted
from scanengine.tensor._variable import TensorVariable

_MAX_SHIFTED = 8
"""Up to this depth each past value is a carry, and can live in registers. Deeper taps share a ring."""


def as_state(title: str, new: TensorVariable, like: Value, code: Code, shape: Shape | None = None) -> Value:
    """`new` with the dtype of `like`, which it must be able to replace, and by default with its `shape`."""
    if not np.can_cast(common_dtype([TensorVariable(like), new]), like.dtype):
        raise TypeError(
            f"{title} is {like.dtype}, but its new value is {new.dtype}; "
            f"start it as {new.dtype}, or cast the new value to {like.dtype}"
            + promotion_note(new._value, like.dtype)
        )
    checks, shape = Checks(title, like, new._value), like.shape if shape is None else shape
    checks.same_shape(shape, new._value.shape, code)
    return checks.attach(assume(converted(new, like.dtype), shape))


class StateDType(NamedTuple):
    """What a state that starts from a Python number has become so far."""

    dtype: DType
    is_weak: bool

    @staticmethod
    def of(*variables: TensorVariable) -> StateDType:
        return StateDType(common_dtype(variables), all(x._weak for x in variables))

    def meeting(self, output: TensorVariable) -> StateDType:
        """What a state of this kind becomes if the step returns `output` for it."""
        if not self.is_weak:
            return self
        return StateDType.of(TensorVariable(constant(0, self.dtype), weak=True), output)


class State:
    """One entry of ``outputs_info``, inside the loop that `step` belongs to."""

    def __init__(
        self, given: Tapped, step: Value, title: str, kind: StateDType, *, truncated: bool = False
    ) -> None:
        assert isinstance(step.op, Parameter)
        self._title = title
        self._step = step
        self._depth = -min(given.taps)
        start = given.variable
        self.kind = kind
        rows = self._checked(converted(start, self.kind.dtype))
        is_whole = self._depth == 1 or self._is_ring
        self._initials = [rows] if is_whole else [take_row(rows, row) for row in range(self._depth)]
        self._currents = [parameter(step.op.scope, *x.type, name=start.name) for x in self._initials]
        for current, initial in zip(self._currents, self._initials, strict=True):
            mark_source(current, initial)
        pasts = [self._unless_initial(rows, tap) if truncated else self._past(tap) for tap in given.taps]
        self.arguments = [TensorVariable(past, weak=self.kind.is_weak) for past in pasts]

    def _checked(self, initial: Value) -> Value:
        if self._depth == 1:
            return initial
        checks = Checks(self._title, initial)
        if not initial.ndim:
            checks.refuse(Code.TAPS, (0, self._depth))
        checks.equal(initial.shape[0], self._depth, Code.TAPS, [0])
        return checks.attach(assume(initial, (self._depth, *initial.shape[1:])))

    @property
    def _is_ring(self) -> bool:
        return self._depth > _MAX_SHIFTED

    def _slot(self, step: Value, tap: int) -> list[Value]:
        return [elementwise("remainder", elementwise("add", step, self._depth + tap), self._depth)]

    def _past(self, tap: int) -> Value:
        return (
            gather(self._currents[0], 0, self._slot(self._step, tap))
            if self._is_ring
            else self._currents[tap]
        )

    def _unless_initial(self, rows: Value, tap: int) -> Value:
        """`_past`, taken straight from `rows` while it is one of them, since truncation cuts the carries."""
        if tap == -1:
            return self._past(tap)
        is_initial = elementwise("less", self._step, -tap)
        return where(is_initial, gather(rows, 0, self._slot(self._step, tap)), self._past(tap))

    def newest(self, final: Value, steps: Value) -> Value:
        """The state after `steps` steps, given the final value of its last carry."""
        return gather(final, 0, self._slot(steps, -1)) if self._is_ring else final

    def advance(self, new: TensorVariable) -> tuple[Value, list[Carry]]:
        """The checked new value, and the carries that pass it on."""
        past = self.arguments[0]._value
        value = as_state(self._title, new, past, Code.STATE)
        ring = self._currents[0]
        nexts = (
            [scatter(ring, 0, self._slot(self._step, 0), value)]
            if self._is_ring
            else [*self._currents[1:], value]
        )
        return value, [Carry(*each) for each in zip(self._currents, self._initials, nexts, strict=True)]
