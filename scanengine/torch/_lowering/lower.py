"""From a template to a function of the engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import scanengine as se
import scanengine.tensor as T
from scanengine._frontend import Function, GradientRule, inherit, seeded_stream
from scanengine.torch._errors import refusal
from scanengine.torch._ir import (
    COTANGENTS,
    FUNCTION,
    NARROW,
    OVERWRITE,
    SELECT,
    AtenCall,
    AtenLoop,
    AtenValue,
    walk,
)
from scanengine.torch._lowering.template import Affine, RealRef, SizeFormula, SizeRef, StepTable, Template
from scanengine.torch._rules import apply_rule, window
from scanengine.torch._tensors import ENGINE_DTYPES


def lower(template: Template, guess: Sequence[SizeFormula], device: str) -> Function:
    """Its arguments are the template's inputs and tables, the reals and a seed if needed, and an anchor.

    The anchor is an empty array, whose shape gives the length.
    """
    anchor, seed = T.tensor("length", shape=(None, 0), dtype="bool"), T.lscalar("seed")
    reals = T.tensor("numbers", shape=(len(template.reals),), dtype="float64")
    lowering = _Lowering([each.at(anchor.shape[0]) for each in guess], reals, seeded_stream(seed))
    inputs = []

    def declared(shape: Sequence[SizeRef], dtype: Any) -> T.TensorVariable:
        sizes = list(map(lowering.number, shape))
        inputs.append(T.tensor(shape=[n if isinstance(n, int) else None for n in sizes], dtype=dtype))
        return T.specify_shape(inputs[-1], sizes)

    for x, shape in zip(template.inputs, template.shapes, strict=True):
        lowering.values[x] = declared(shape, ENGINE_DTYPES[x.dtype])
    for at, (table, shape) in enumerate(zip(template.tables, template.table_shapes, strict=True)):
        lowering.tables[at] = declared(shape, table.dtype)
    lowering.run(template.statements)
    outputs = [lowering.values[x] for x in template.outputs]
    inputs += [reals] if template.reals else []
    inputs += [seed] if template.draws else []
    return se.function([*inputs, anchor], outputs, device=device, on_unused_input="ignore")


class _Lowering:
    def __init__(self, sizes: Sequence[Any], reals: T.TensorVariable, stream: se.RandomStream) -> None:
        self.values: dict[AtenValue, Any] = {}
        self.tables: dict[int, T.TensorVariable] = {}
        """Each table, indexed by the steps of the loops that are being lowered."""
        self._sizes, self._reals, self._stream = sizes, reals, stream
        self._counters: list[T.TensorVariable] = []
        self._rules: dict[AtenValue, GradientRule] = {}

    def number(self, number: Any) -> Any:
        match number:
            case SizeRef(position):
                return self._sizes[position]
            case RealRef(position):
                return self._reals[position]
            case StepTable(position):
                return self.tables[position]
            case Affine(first, strides):
                steps = zip(strides, self._counters, strict=False)
                return sum((stride * counter for stride, counter in steps if stride), self.number(first))
        return number

    def run(self, statements: Sequence[AtenCall | AtenLoop]) -> None:
        for statement in statements:
            with inherit(statement.site.origin):
                results = self._call(statement) if isinstance(statement, AtenCall) else self._loop(statement)
            self.values.update(zip(statement.results, results, strict=True))

    def _arguments(self, call: AtenCall) -> list[Any]:
        return call.arguments((self.values[x] for x in call.operands), map(self.number, call.numbers))

    def _call(self, call: AtenCall) -> Sequence[T.TensorVariable]:
        arguments = self._arguments(call)
        if call.op is COTANGENTS:
            rule = self._rules[call.results[0]] = GradientRule(arguments[0])
            return [*rule.results, *rule.cotangents]
        if call.op is FUNCTION:
            _, values, _, inputs, gradients = arguments
            if not gradients:
                return list(map(se.disconnected_grad, values))
            return self._rules[call.arguments()[2]].attach(inputs, gradients)
        if call.op is OVERWRITE:
            rule = GradientRule(arguments[1:])
            return rule.attach(arguments[:1], rule.cotangents)
        try:
            results = apply_rule(call, arguments, self._stream)
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            way_out = "write it in simpler operations, or do it outside the compiled function"
            raise refusal(f"`{call.op.run}` with these arguments", call.site.origin, way_out) from error
        return list(map(se.disconnected_grad, results)) if call.is_detached else results

    def _loop(self, loop: AtenLoop) -> list[T.TensorVariable]:
        trips, values, outer_tables = self.number(loop.trips), self.values, self.tables
        rows = {each.row: values[each.whole] for each in loop.sequences}
        body = list(self._hoisted(loop, trips, rows))
        tables = {at: outer_tables[at] for at in _tables_along(loop, len(self._counters))}

        def step(state: list[Any], x: tuple[Any, list[Any], dict[int, Any]]) -> tuple[list[Any], list[Any]]:
            counter, given, self.tables = *x[:2], outer_tables | x[2]
            values.update(
                zip([*(carry.current for carry in loop.carries), *rows], [*state, *given], strict=True)
            )
            self._counters.append(counter)
            self.run(body)
            self._counters.pop()
            return [values[carry.next] for carry in loop.carries], [values[each.row] for each in loop.outputs]

        step.__name__ = "<step>"  # which is no name, so that a message gives the user's line instead
        initial = [values[carry.initial] for carry in loop.carries]
        sequences = T.arange(trips), list(rows.values()), tables
        finals, stacked = se.recur(step, initial, sequences, checkpoint=loop.checkpoint)
        self.tables = outer_tables
        return [*finals, *stacked]

    def _hoisted(
        self, loop: AtenLoop, trips: Any, rows: dict[AtenValue, Any]
    ) -> Iterator[AtenCall | AtenLoop]:
        """The calls that stay in the step.

        Invariant calls are lowered here, before the loop. Those that walk along an array join `rows`.
        """
        varying, depth = set(loop.parameters), len(self._counters)
        for call in loop.body:
            if (
                isinstance(call, AtenCall)
                and varying.isdisjoint(call.operands)
                and not _must_stay_in_step(call)
            ):
                moving = [x for x in call.numbers if _moves(x, depth)]
                if not moving:
                    self.run([call])
                    continue
                with inherit(call.site.origin):
                    if (sequence := self._sequence(call, trips, depth)) is not None:
                        rows[call.results[0]] = sequence
            varying.update(call.results)
            if call.results[0] not in rows:
                yield call

    def _sequence(self, call: AtenCall, trips: Any, depth: int) -> T.TensorVariable | None:
        """All the rows, or all the adjacent windows, that `call` takes in turn."""
        if call.op not in (SELECT, NARROW) or not isinstance(start := call.numbers[0], Affine):
            return None
        if any(not isinstance(x, SizeRef) for x in call.numbers[1:]):
            return None
        x, dim, first, *width = self._arguments(call)
        stride = start.strides[depth]
        first = first + stride * (trips - 1) if stride < 0 else first
        if not width:
            whole = window(x, dim, first, trips, abs(stride))
        elif isinstance(width[0], int) and width[0] == abs(stride):
            shape = (*x.shape[:dim], trips, width[0], *x.shape[dim + 1 :])
            whole = window(x, dim, first, trips * width[0]).reshape(shape)
        else:
            return None
        whole = T.moveaxis(whole, dim, 0)
        return T.flip(whole, 0) if stride < 0 else whole


def _must_stay_in_step(call: AtenCall) -> bool:
    return call.op.is_random or call.op in (COTANGENTS, FUNCTION)


def _moves(number: Any, depth: int) -> bool:
    if isinstance(number, Affine):
        return number.strides[depth] != 0
    return isinstance(number, StepTable) and number.depth <= depth


def _tables_along(loop: AtenLoop, depth: int) -> list[int]:
    numbers = (x for call in walk(loop.body) if isinstance(call, AtenCall) for x in call.numbers)
    return [x.position for x in numbers if isinstance(x, StepTable) and _moves(x, depth)]
