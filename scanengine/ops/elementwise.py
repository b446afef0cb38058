"""Applying a scalar function to every element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from scanengine.graph import sizes as algebra
from scanengine.graph.dtypes import BOOL, DTYPES, FLOAT64, SIGNED, DType, compute_dtype
from scanengine.graph.node import Array, Node, Op, TensorType, Value, apply
from scanengine.graph.saving import DTYPE, Field, SavedAs
from scanengine.graph.sizes import Shape, Size
from scanengine.graph.validity import Problems, same_dtype, same_shape, takes
from scanengine.ops.leaves import constant
from scanengine.ops.movement import assume, broadcast, with_rank
from scanengine.ops.scalar_functions import FUNCTIONS, Partials
from scanengine.ops.terms import Term

_MAX_TERMS = 8
SIZE_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "negative": lambda a: -a,
    "minimum": algebra.minimum,
    "maximum": algebra.maximum,
    "floor_divide": algebra.floor_divide,
    # By 0 and by -1 it is 0, and by -1 the quotient could overflow.
    "remainder": lambda a, b: algebra.select(
        b * algebra.differ(b, -1), a - b * algebra.floor_divide(a, b), 0
    ),
}


@dataclass(frozen=True)
class Elementwise(Op):
    """A row of `FUNCTIONS`, on inputs of one rank. Only axes of a literal 1 broadcast."""

    function: str
    dtype: DType
    is_relaxed: bool = field(default=False, compare=False)
    """For a sum or a cast of cotangents: passes may drop the sign of a zero, and round later."""

    saved_as = SavedAs(
        "elementwise",
        {"function": Field("function"), "dtype": Field("dtype", DTYPE), "relaxed": Field("is_relaxed")},
    )

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType:
        return TensorType(self.dtype, common_shape([x.shape for x in inputs]))

    def problems(self, node: Node) -> Problems:
        row, [result] = FUNCTIONS[self.function], node.outputs
        yield from takes(node, row.arity)
        operands = node.inputs[self.function == "where" :]
        if self.function == "where":
            yield from same_dtype("the condition", node.inputs[0].dtype, BOOL)
        for x in operands:
            yield from same_dtype("an operand", x.dtype, operands[0].dtype)
        if self.function != "cast":
            yield from same_dtype("the result", result.dtype, BOOL if row.is_predicate else operands[0].dtype)
        for x in node.inputs:
            stretched = [b if a == 1 else a for a, b in zip(x.shape, result.shape, strict=False)]
            yield from same_shape("an operand", (*stretched, *x.shape[result.ndim :]), result.shape)

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        if self.function == "cast":
            return inputs[0].astype(self.dtype)
        widened = [x.astype(compute_dtype(x.dtype), copy=False) for x in inputs]
        return np.asarray(FUNCTIONS[self.function].evaluate(*widened), self.dtype)

    def vjp(self, cotangent: Value, result: Value) -> list[Value | None]:
        return [
            cast(_sum_to(partial.value, result.shape, x.shape), x.dtype, is_relaxed=True)
            if partial and x.is_float
            else None
            for partial, x in zip(self._partials(cotangent, result), result.inputs, strict=True)
        ]

    def jvp(self, result: Value, *tangents: Value | None) -> Value | None:
        if self.function == "where":
            return where(result.inputs[0], tangents[1] or 0, tangents[2] or 0)
        terms = [x.value for at, t in enumerate(tangents) if t and (x := self._partials(t, result)[at])]
        return broadcast(cast(functools.reduce(add, terms), self.dtype), result.shape) if terms else None

    def _partials(self, factor: Value, result: Value) -> Partials:
        """`factor` times the slope in each input."""
        row = FUNCTIONS[self.function]
        if row.derivative is None:
            return [None] * len(result.inputs)

        def widened(x: Value, *, is_relaxed: bool = False) -> Term:
            return _term(cast(x, FLOAT64 if row.formula else compute_dtype(x.dtype), is_relaxed=is_relaxed))

        # In a dtype for storage, a derivative is rounded once, not after each of its operations.
        return row.derivative(widened(factor, is_relaxed=True), *map(widened, (result, *result.inputs)))

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Value:
        return apply(self, inputs)

    def source_axes(self, result: Value, axis: int) -> dict[int, int]:
        return {at: axis for at, x in enumerate(result.inputs) if x.shape[axis] != 1}

    def as_size(self, sizes: Shape, *inputs: Value) -> Size | None:
        if any(x.is_float for x in inputs) or not (
            self.function == "cast" or self.function in SIZE_ARITHMETIC
        ):
            return None
        operands = [x.as_size() for x in inputs]
        if self.function == "cast":
            return (
                operands[0]
                if np.can_cast(inputs[0].dtype, self.dtype) or _fits(operands[0], self.dtype)
                else None
            )
        size = SIZE_ARITHMETIC[self.function](*operands) if all(map(_is_simple, operands)) else None
        return size if size is not None and _fits(size, self.dtype) else None

    @property
    def label(self) -> str:
        return self.function


def _fits(size: Size, dtype: DType) -> bool:
    """Whether `size` will not wrap around in `dtype`, which the algebra of sizes knows nothing of."""
    if dtype == BOOL:
        return False
    low, high = algebra.bounds(size)
    if DTYPES[dtype].least <= low and high <= DTYPES[dtype].most:
        return True
    # Lengths, which have no upper bound, are taken to fit 32 bits, and sums of a few data to fit 64.
    data = [[a for a in atoms if _is_data(a)] for atoms, _ in algebra.terms_of(size)]
    is_wide = dtype in SIGNED and dtype.itemsize >= 4 and not isinstance(size, int)
    return is_wide and max(map(len, data)) <= (dtype.itemsize == 8)


def _is_data(atom: algebra.Atom) -> bool:
    return any(leaf.bounds[1] != math.inf for leaf in atom.leaves)


def _is_simple(size: Size) -> bool:
    """The cap that keeps a long chain of integer arithmetic from growing a huge polynomial."""
    terms = algebra.terms_of(size)
    return len(terms) <= _MAX_TERMS and all(len(atoms) <= 4 and abs(k) < 2**15 for atoms, k in terms)


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """The shape of an elementwise result. Of sizes that are trusted to agree, a known one wins."""
    if shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    result: list[Size] = []
    for column in zip(*shapes, strict=True):
        sizes = [size for size in column if size != 1]
        known = [size for size in sizes if isinstance(size, int)]
        result.append((known or sizes or [1])[0])
    return tuple(result)


def _sum_to(partial: Value, full_shape: Shape, shape: Shape) -> Value:
    from scanengine.ops.reduce import reduce  # its own gradient is elementwise

    axes = [axis for axis, size in enumerate(shape) if size == 1 and full_shape[axis] != 1]
    return assume(reduce("sum", broadcast(partial, full_shape), axes), shape)


def elementwise(function: str, *operands: Value | float) -> Value:
    """Apply `function`. The dtypes must agree already, and a number takes theirs."""
    values = [x for x in operands[function == "where" :] if isinstance(x, Value)]
    dtype = values[0].dtype
    inputs = [x if isinstance(x, Value) else constant(x, dtype) for x in operands]
    ndim = max([len(x.shape) for x in inputs])
    op = Elementwise(function, BOOL if FUNCTIONS[function].is_predicate else dtype)
    return apply(op, [with_rank(x, ndim) for x in inputs])


def cast(x: Value, dtype: DType, *, is_relaxed: bool = False) -> Value:
    return x if x.dtype == dtype else apply(Elementwise("cast", dtype, is_relaxed), [x])


def accumulate(total: Value, term: Value) -> Value:
    """Add one cotangent to another of its shape, in the dtype of `total`."""
    op = Elementwise("add", total.dtype, is_relaxed=True)
    return apply(op, [total, cast(term, total.dtype, is_relaxed=True)])


def add(a: Value, b: Value) -> Value:
    return elementwise("add", a, b)


def multiply(a: Value, b: Value) -> Value:
    return elementwise("multiply", a, b)


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    return elementwise("where", condition, a, b)


def in_float64(formula: Callable[..., Term], operands: Sequence[Value], dtype: DType) -> Value:
    """`formula` of the widened `operands`, rounded to `dtype`."""
    return cast(formula(*(_term(cast(x, FLOAT64)) for x in operands)).value, dtype)


def _term(value: Value) -> Term:
    return Term(value, elementwise)
