"""The loop IR's interpreter: what a function means, a value at a time. It is for tests.

Work that is declared independent, the lanes of a vector and the parts of a `Parallel`, runs
backwards, so that a false declaration gives a wrong result.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from scanengine.graph.sizes import FORMULAS, Atom, Formula, Size
from scanengine.loopir import ir
from scanengine.loopir.checked_memory import uninitialised
from scanengine.loopir.numpy_routines import routines
from scanengine.loopir.partition import Target
from scanengine.loopir.walk import assigned_in, free_in
from scanengine.lowering.overflow import INT64_MAX
from scanengine.lowering.views import Buffer, Literal
from scanengine.ops.scalar_functions import FUNCTIONS
from scanengine.perform import Status

Environment = MutableMapping[ir.Parameter, Any]
"""A number for each atom, and a `Pointer` for each buffer."""

_INTRINSICS: dict[str, Any] = {
    "position": lambda index, size: max(min(index + size if index < 0 else index, size - 1), 0),
    "minimum_of_chain": np.minimum,
    "maximum_of_chain": np.maximum,
    "unfused": np.asarray,
    "round_to_half": np.float16,
    "vector_power": np.power,
    "vector_float64": np.float64,
    "sum_of_lanes": np.sum,
}


def interpret(function: ir.Function, given: Sequence[int], outside: Environment, target: Target) -> int:
    """Run `function`, and return its status. The variables that it sets are changed in `outside`.

    A `Parallel` has a part for each of the target's threads.

    Raises
    ------
    OutOfBounds
        If it reads or writes outside an array.
    KeyError
        If it uses what was neither declared nor passed.
    """
    with np.errstate(all="ignore"):
        frame = _Frame(function, given, outside, _Machine(target))
        status = frame.run()
    outside.update({x: frame.values[x] for x in assigned_in(function.body) if x in outside})
    return status


def evaluate(size: Size, values: Mapping[ir.Parameter, Any]) -> int:
    """Sizes saturate, as they do in C."""
    if isinstance(size, int):
        return size

    def of(atom: Atom) -> Size:
        if isinstance(atom, Formula):
            return FORMULAS[atom.kind](*(evaluate(each, values) for each in atom.arguments))
        return int(values[atom])

    exact = sum(factor * math.prod(map(of, monomial)) for monomial, factor in size.terms)
    assert isinstance(exact, int)
    return max(-INT64_MAX, min(exact, INT64_MAX))


class _Exited(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


class _Machine:
    """What the calls of one run share."""

    def __init__(self, target: Target) -> None:
        self.parts, self.routines = target.threads, routines(target)
        self._parameters: dict[ir.Function, list[ir.Parameter]] = {}

    def parameters(self, function: ir.Function) -> list[ir.Parameter]:
        if function not in self._parameters:
            self._parameters[function] = free_in(function)
        return self._parameters[function]


class _Frame:
    """One call. It sees only its parameters."""

    def __init__(
        self, function: ir.Function, given: Sequence[int], outside: Environment, machine: _Machine
    ) -> None:
        self._function, self._machine = function, machine
        self.values: Environment = dict(zip(function.given, given, strict=True))
        self.values.update(
            (x, outside[x]) for x in machine.parameters(function) if isinstance(x, Atom | Buffer)
        )

    def run(self) -> int:
        status: int = Status.FINISHED
        try:
            self._block(self._function.body)
        except _Exited as exited:
            status = exited.status
        self._block(self._function.epilogue)
        return status

    def _size(self, size: Size) -> int:
        return evaluate(size, self.values)

    def _elements(self, first: Size, lanes: int) -> Any:
        return self._size(first) + (np.arange(lanes) if lanes > 1 else 0)

    def _block(self, block: ir.Block) -> None:
        for statement in block:
            self._statement(statement)

    def _statement(self, statement: ir.Statement) -> None:
        values, parts = self.values, self._machine.parts
        match statement:
            case ir.Let(var, value) | ir.Set(var, value):
                values[var] = self._expr(value)
            case ir.Store(buffer, index, value):
                values[buffer].write(self._elements(index, ir.lanes_of(value)), self._expr(value))
            case ir.Alloc(buffer):
                values[buffer] = uninitialised(buffer.dtype, self._size(buffer.count))
            case ir.For():
                self._loop(statement)
            case ir.If(condition, body):
                self._block(body if self._size(condition) else ())
            case ir.Group(body):
                self._block(body)
            case ir.Parallel():
                for part in reversed(range(parts)):
                    values[statement.part], values[statement.parts] = part, parts
                    self._block(statement.body)
            case ir.Spawn(task):
                for part in reversed(range(parts)):
                    _Frame(task, (part, parts), values, self._machine).run()
            case ir.Call(callee, arguments):
                self._call(callee, [self._argument(each) for each in arguments])
            case ir.Exit(status):
                raise _Exited(status)
            case _:
                raise AssertionError(f"a {type(statement).__name__} cannot be interpreted")

    def _loop(self, loop: ir.For) -> None:
        positions = range(self._size(loop.start), self._size(loop.stop))
        for position in reversed(positions) if loop.is_vector else positions:
            self.values[loop.counter] = position
            self._block(loop.body)
            if self._size(loop.until):
                break

    def _argument(self, argument: ir.Argument) -> Any:
        if isinstance(argument, ir.Address):
            return self.values[argument.buffer].moved(self._size(argument.offset))
        return argument if isinstance(argument, ir.Routine | ir.Function) else self._size(argument)

    def _call(self, callee: ir.Routine | ir.Function, arguments: list[Any]) -> None:
        if isinstance(callee, ir.Routine):
            self._machine.routines[callee.name](*arguments)
        else:
            passed = dict(zip(self._machine.parameters(callee), arguments, strict=True))
            _Frame(callee, (), passed, self._machine).run()

    def _expr(self, expr: ir.Expr) -> Any:
        """A NumPy scalar or vector of the expression's dtype."""
        match expr:
            case ir.Var():
                return expr.dtype.type(self.values[expr])
            case ir.Load(buffer, index, lanes):
                return self.values[buffer].read(self._elements(index, lanes))
            case ir.Zeros(dtype, lanes):
                return np.zeros(lanes, dtype) if lanes > 1 else dtype.type(0)
            case ir.Apply("where", _, (condition, a, b)):
                return self._expr(a if self._expr(condition) else b)
            case ir.Apply(function, dtype, operands):
                meaning = _INTRINSICS.get(function) or FUNCTIONS[function].evaluate
                return np.asarray(meaning(*map(self._expr, operands))).astype(dtype)[()]
            case Literal(dtype, bits):
                return np.frombuffer(bits, dtype)[0]
            case ir.Index(size, dtype):
                return np.int64(self._size(size)).astype(dtype)
        raise AssertionError(f"a {type(expr).__name__} cannot be interpreted")
