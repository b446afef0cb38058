"""Writing loop IR a statement at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np

from scanengine.graph.dtypes import BOOL
from scanengine.graph.node import DType
from scanengine.graph.origin import current_origin
from scanengine.graph.sizes import Size
from scanengine.loopir.ir import (
    Alloc,
    Apply,
    Block,
    Expr,
    For,
    Grain,
    Group,
    If,
    Index,
    Let,
    Parallel,
    Reduction,
    Statement,
    Var,
    lanes_of,
)
from scanengine.lowering.views import Buffer, Literal
from scanengine.ops.scalar_functions import FUNCTIONS


class Builder:
    def __init__(self) -> None:
        self._statements: list[Statement] = []

    def finish(self) -> Block:
        return tuple(self._statements)

    def emit(self, statement: Statement) -> None:
        self._statements.append(statement)

    def let(self, value: Expr) -> Var:
        self.emit(Let(var := Var(value.dtype, lanes=lanes_of(value)), value))
        return var

    def index(self, size: Size, most: float = math.inf) -> Size:
        """`size` as it is now, computed once. The caller knows that it lies between 0 and `most`."""
        if isinstance(size, int):
            return size
        self.emit(Let(var := Var(most=most), Index(size)))
        return var.size

    def alloc(self, dtype: DType, count: int, name: str) -> Buffer:
        self.emit(Alloc(buffer := Buffer(dtype, (count,), name, current_origin())))
        return buffer

    @contextmanager
    def _inside(self, close: Callable[[Block], Statement]) -> Iterator[None]:
        outer, self._statements = self._statements, []
        yield
        body, self._statements = self.finish(), outer
        self.emit(close(body))

    @contextmanager
    def loop(
        self,
        start: Size,
        stop: Size,
        *,
        is_vector: bool = False,
        reductions: tuple[Reduction, ...] = (),
        until: Size = 0,
        unroll: int = 1,
        steps: int = 0,
        most: float = math.inf,
    ) -> Iterator[Size]:
        """The counter never exceeds `most`."""
        counter = Var(most=most)
        manner = (is_vector, reductions, until, unroll, steps)
        with self._inside(lambda body: For(counter, start, stop, body, *manner)):
            yield counter.size

    def unrolled(self, count: Size) -> AbstractContextManager[Size]:
        """A loop that CUDA's compiler is to unroll whole."""
        assert isinstance(count, int)
        return nullcontext(0) if count == 1 else self.loop(0, count, unroll=count, most=count - 1)

    @contextmanager
    def only_if(self, condition: Size) -> Iterator[None]:
        if condition == 1:
            yield
            return
        with self._inside(lambda body: If(condition, body)):
            yield
        if condition == 0:
            self._statements.pop()

    def group(self) -> AbstractContextManager[None]:
        return self._inside(Group)

    @contextmanager
    def parallel(self, work: Size, grain: Grain) -> Iterator[tuple[Size, Size]]:
        part, parts = Var(), Var()
        with self._inside(lambda body: Parallel(part, parts, body, work, grain)):
            yield part.size, parts.size


def number(value: float, dtype: DType) -> Literal:
    return Literal(dtype, np.array(value, dtype).tobytes())


def call(function: str, *operands: Expr) -> Expr:
    return Apply(function, BOOL if FUNCTIONS[function].is_predicate else operands[-1].dtype, operands)


def cast(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype == dtype else Apply("cast", dtype, (value,))
