"""From what users pass to values, dtypes, sizes and axes, by NumPy 2's rules."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from scanengine import tensor
from scanengine._config import config
from scanengine.graph.dtypes import BOOL, DTYPES, FLOATS, INDEX, INTEGERS, Category, DType, category_of, named
from scanengine.graph.node import Array, Value
from scanengine.graph.sizes import Shape, Size, less
from scanengine.ops import leaves
from scanengine.ops.annotations import unannotated
from scanengine.ops.elementwise import cast
from scanengine.ops.gather import take_row
from scanengine.ops.movement import full
from scanengine.shapecheck.data import read_array, refuse_masked
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._narrowing import checked_cast, is_rounded, mark_defaulted, warn, warn_if_rounded
from scanengine.tensor._variable import SymbolicShape, TensorVariable

TensorLike: TypeAlias = Any
"""A variable, an array, a number, or nested lists of those."""
_CONSTANT = "a constant"


class _Number(TensorVariable):
    """A Python number. It keeps its digits until it meets a dtype."""

    def __init__(self, number: bool | int | float) -> None:
        if not -(2**63) <= number < 2**64:
            number = float(number)  # no integer dtype holds it, but it can still scale a float
        dtype = config.floatX if isinstance(number, float) else np.result_type(number)
        super().__init__(leaves.constant(number, to_dtype(dtype)), weak=not isinstance(number, bool))
        self._number = number
        self._written: list[Value] = []
        self._copies: list[_Number] = []

    def written_as(self, dtype: DType) -> Value:
        self._written.append(value := leaves.constant(self._number, dtype))
        return value

    def copy(self, name: str | None = None) -> TensorVariable:
        self._copies.append(result := _Number(self._number))
        result.name = name
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        # With its occurrences, so that it still stands for them in a graph that is pickled beside it.
        return *super().__reduce__(), [TensorVariable(value) for value in occurrences(self)]

    def __setstate__(self, written: list[TensorVariable]) -> None:
        self._written = [unannotated(x._value) for x in written]


class _Literal(_Number):
    """A number written straight into an operation. Nobody holds it, so nothing can replace it."""


def to_dtype(dtype: Any) -> DType:
    """`dtype` in native byte order. None, and Theano's ``"floatX"``, mean ``config.floatX``."""
    is_default = dtype is None or (isinstance(dtype, str) and dtype == "floatX")
    if isinstance(dtype, int | TensorVariable):
        raise TypeError(f"{dtype!r} is not a dtype; a shape is one argument, as in T.zeros((2, 3))")
    given = config.floatX if is_default else dtype
    result = named(str(given)) if isinstance(given, str) else np.dtype(given)
    if not category_of(result) or np.dtype(result.name) not in DTYPES:
        raise TypeError(
            f"the dtype {result} is not supported; use bool, an integer, or a float of 16 to 64 bits"
        )
    return np.dtype(result.name)


def holds_variables(x: Any) -> bool:
    return isinstance(x, TensorVariable) or (isinstance(x, list | tuple) and any(map(holds_variables, x)))


def _holds_float64(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return not {int, float}.issuperset(map(type, x)) and any(map(_holds_float64, x))
    return bool(getattr(x, "dtype", None) == "float64")


def read_numbers(given: Any, title: str) -> tuple[Array, bool]:
    """`given` as an array, and whether that took ``floatX``, as Python's floats and lists of floats do."""
    array = read_array(given, title)
    if array.dtype.kind in "OSU" and not isinstance(given, np.ndarray):
        raise TypeError(f"expected a variable, an array or numbers, not {reprlib.repr(given)}")
    takes_default = category_of(array.dtype) is Category.FLOAT and (
        type(given) is float or isinstance(given, list | tuple)
    )
    dtype = to_dtype(None if takes_default else array.dtype)
    if takes_default and _holds_float64(given) and is_rounded(array, dtype):
        warn(f"a list takes the default dtype, so its float64 values are rounded to {dtype}; pass an array")
    return array.astype(dtype, copy=False), takes_default


def constant(value: Any, name: str | None = None, dtype: Any = None) -> TensorVariable:
    """A copy of `value`. An array keeps its dtype, a list of floats takes ``floatX``, a number is weak."""
    if type(value) in (bool, int, float) and dtype is None:
        result: TensorVariable = _Number(value)
    elif dtype is None:
        array, takes_default = read_numbers(value, _CONSTANT)
        result = _from_array(array)
        if takes_default:
            mark_defaulted(result._value)
    else:
        result = _from_array(read_array(value, _CONSTANT, to_dtype(dtype)))
    result.name = name
    return result


def _from_array(array: Array) -> TensorVariable:
    first = array.flat[:1]
    is_uniform = array.size > 1 and array.tobytes() == first.tobytes() * array.size
    return TensorVariable(full(array.shape, first[0], array.dtype) if is_uniform else leaves.constant(array))


def as_tensor(x: TensorLike, name: str | None = None, dtype: Any = None) -> TensorVariable:
    """`x` if it is a variable, else a `constant`. A list that holds variables is stacked."""
    if isinstance(x, SymbolicShape) and not x:
        x, dtype = [], dtype or "int64"
    if not holds_variables(x):
        return constant(x, name, dtype)
    if not isinstance(x, TensorVariable):
        return tensor.stack(x if dtype is None else [as_tensor(item, dtype=dtype) for item in x])
    if dtype is None or to_dtype(dtype) == x._value.dtype:
        return x
    return TensorVariable(converted(x, to_dtype(dtype)))


def asarray(x: TensorLike, dtype: Any = None) -> TensorVariable:
    """`as_tensor`, with NumPy's arguments."""
    return as_tensor(x, dtype=dtype)


def array(x: TensorLike, dtype: Any = None, *, copy: bool | None = True) -> TensorVariable:
    """`asarray`. A variable never changes, so it needs no copy."""
    return as_tensor(x, dtype=dtype)


def operand(x: TensorLike) -> TensorVariable:
    """`x` as the operand of arithmetic, where a list of floats is float64, as it is to NumPy."""
    if type(x) in (bool, int, float):
        return _Literal(x)
    is_list = isinstance(x, list | tuple) and x and not holds_variables(x)
    return as_tensor(read_array(x, _CONSTANT) if is_list else x)


def to_value(x: TensorLike) -> Value:
    value = as_tensor(x)._value
    if type(x) is float:
        mark_defaulted(value)
    return value


def begin(name: str, x: TensorLike) -> tuple[Checks, Value]:
    """The checks of the operation `name`, and its one operand."""
    value = to_value(x)
    return Checks(name, value), value


def occurrences(x: TensorVariable) -> list[Value]:
    """Every value that stands for `x`, its own first. A Python number is written anew for each use."""
    if not isinstance(x, _Number):
        return [x._value]
    return [x._value, *x._written, *(value for copy in x._copies for value in occurrences(copy))]


def literal_in(x: TensorVariable) -> bool | int | float | None:
    """`number_in`, if the program may rely on that value."""
    return x._number if isinstance(x, _Literal) else None


def number_in(x: TensorVariable) -> bool | int | float | None:
    """The Python number that `x` was made from, if it was."""
    return x._number if isinstance(x, _Number) else None


def converted(x: TensorVariable, dtype: DType) -> Value:
    """`x` as `dtype`. As in NumPy, a weak integer must fit an integer dtype."""
    if isinstance(x, _Number):
        return x.written_as(dtype)
    return checked_cast(x._value, dtype) if x._weak else cast(x._value, dtype)


def stored(operation: str, x: TensorLike, target: Value) -> Value:
    """`x` in the dtype of `target`, for an operation that writes it there."""
    if not (part := operand(x))._weak and (not isinstance(x, list | tuple) or _holds_float64(x)):
        warn_if_rounded(operation, part._value, target)
    return filler(x, target.dtype)


def filler(x: TensorLike, dtype: DType) -> Value:
    """`x` as elements of `dtype`. The Python numbers of a list are weak, each on its own."""
    return as_tensor(x, dtype=dtype)._value if isinstance(x, list | tuple) else converted(operand(x), dtype)


def promotion_types(variables: Iterable[TensorVariable]) -> list[Any]:
    """What stands for each in a ufunc's ``resolve_dtypes``.

    A weak one takes the dtype of a typed float here, since not every ``ml_dtypes`` knows that rule.
    """
    kinds = [(x._value.dtype, x._weak and x._value.dtype != BOOL) for x in variables]
    typed = [dtype for dtype, is_weak in kinds if dtype in FLOATS and not is_weak]
    return [
        dtype if not is_weak else typed[0] if typed else float if dtype in FLOATS else int
        for dtype, is_weak in kinds
    ]


def common_dtype(variables: Iterable[TensorVariable]) -> DType:
    kinds = promotion_types(variables)
    return np.result_type(*(kind() if isinstance(kind, type) else kind for kind in kinds))


def to_size(checks: Checks, x: Any, what: str = "a size") -> Size:
    """An integer, or an integer scalar variable, as a size."""
    if not isinstance(x, TensorVariable):
        refuse_masked(x, what)
        try:
            return operator.index(x)
        except TypeError:
            raise TypeError(f"{what} must be an integer, not {x!r}") from None
    if x.ndim or x._value.dtype not in INTEGERS:
        raise TypeError(f"{what} must be an integer scalar, not {x!r}")
    return checks.size_from(cast(x._value, INDEX))


def is_sequence(x: Any) -> bool:
    """Whether `x` is several things, where one would do too."""
    return isinstance(x, list | tuple | range) or getattr(x, "ndim", 0) > 0


def to_sizes(checks: Checks, shape: Any, ndim: int | None = None) -> Shape:
    """A size, a sequence of sizes, or an integer vector whose length is known or is `ndim`."""
    if isinstance(shape, TensorVariable) and shape.ndim == 1:
        vector, count = shape._value, len(shape) if ndim is None else ndim
        checks.equal(vector.shape[0], count, Code.SPECIFIED)
        checks.mention(vector)
        shape = [TensorVariable(take_row(vector, axis)) for axis in range(count)]
    return tuple(to_size(checks, size) for size in (shape if is_sequence(shape) else [shape]))


def to_shape(checks: Checks, shape: Any) -> Shape:
    """Like `to_sizes`, for sizes that may not be negative."""
    sizes = to_sizes(checks, shape)
    for size in sizes:
        checks.forbid(less(size, 0), Code.BAD_SIZE, (size,))
    return sizes


def to_axis(checks: Checks, axis: Any, ndim: int) -> int:
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        checks.operation += f" along axis {axis}"
        checks.refuse(Code.RANK)
    return int(axis % ndim)


def to_axes(checks: Checks, axis: Any, ndim: int) -> tuple[int, ...]:
    """None for all axes, one axis, or several."""
    if axis is None:
        return tuple(range(ndim))
    given: Iterable[Any] = axis if is_sequence(axis) else [axis]
    axes = tuple(to_axis(checks, each, ndim) for each in given)
    if len(set(axes)) != len(axes):
        raise ValueError(f"{checks.operation}: an axis is repeated in {axis}")
    return axes


def finish(checks: Checks, result: Value, *, weak: bool = False) -> TensorVariable:
    """The variable for an operation's result, carrying its obligations."""
    return TensorVariable(checks.attach(result), weak=weak)
