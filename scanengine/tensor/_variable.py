"""The user's handle on a value of the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from scanengine import tensor
from scanengine._config import config
from scanengine.graph.dtypes import DTYPES, INTEGERS
from scanengine.graph.node import Array, Value
from scanengine.graph.origin import current_origin, inherit
from scanengine.graph.sizes import Dim, as_atom
from scanengine.ops.annotations import alias, mention
from scanengine.ops.leaves import from_size
from scanengine.tensor._hints import missing_method, static_hint
from scanengine.tensor._services import services

_NOT_AN_ARRAY = "a symbolic value is not a NumPy array; use the functions of scanengine.tensor, or `eval`"
_SCIPY_NAMES = {"psi": "digamma", "expit": "sigmoid", "log_expit": "log_sigmoid"}


class DTypeName(str):
    """A dtype's name, as Theano gives it, that also answers like the NumPy dtype."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return (
            str.__eq__(self, other)
            if isinstance(other, str)
            else other is not None and np.dtype(self) == other
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __getattr__(self, name: str) -> Any:
        if name == "kind":
            return DTYPES[np.dtype(str(self))].category.value
        if name not in ("name", "itemsize", "type", "char"):
            raise AttributeError(name)
        return getattr(np.dtype(str(self)), name)


def _method(name: str) -> Callable[..., TensorVariable]:
    """The function `name` of ``scanengine.tensor`` as a method. That package is built on this class."""

    def method(self: TensorVariable, *args: Any, **kwargs: Any) -> TensorVariable:
        result: TensorVariable = getattr(tensor, name)(self, *args, **kwargs)
        return result

    method.__name__ = name
    method.__doc__ = f"See ``scanengine.tensor.{name}``."
    return method


def _operators(name: str) -> tuple[Callable[[TensorVariable, Any], TensorVariable], ...]:
    def forward(self: TensorVariable, other: Any) -> Any:
        return getattr(tensor, name)(self, other) if _is_operand(other) else NotImplemented

    def reflected(self: TensorVariable, other: Any) -> Any:
        return getattr(tensor, name)(other, self) if _is_operand(other) else NotImplemented

    return forward, reflected


def _is_operand(x: Any) -> bool:
    return isinstance(x, int | float | list | tuple) or hasattr(type(x), "__array__")


def _unpacked(arguments: tuple[Any, ...]) -> Any:
    """``f(2, 3)`` and ``f((2, 3))`` mean the same."""
    is_packed = len(arguments) == 1 and (
        isinstance(arguments[0], tuple | list | range) or getattr(arguments[0], "ndim", 0) > 0
    )
    return arguments[0] if is_packed else arguments


class TensorVariable:
    """A symbolic array. Make one with `tensor`, `constant` or an operation on others."""

    __hash__ = object.__hash__
    __pandas_priority__ = 10_000  # so that a Series on the left of an operator leaves it to the variable

    def __init__(self, value: Value, *, weak: bool = False) -> None:
        # Each variable has a value of its own, or grad could not tell `x` from `x.reshape(x.shape)`.
        self._value = alias(value) if value.shown else value
        self._value.shown = True
        self._weak = weak

    @property
    def name(self) -> str | None:
        return self._value.name

    @name.setter
    def name(self, name: str | None) -> None:
        self._value.name = None if name is None else str(name)

    @property
    def dtype(self) -> str:
        return DTypeName(self._value.dtype.name)

    @property
    def ndim(self) -> int:
        return self._value.ndim

    @property
    def shape(self) -> SymbolicShape:
        """One weak integer scalar for each axis."""
        x = self._value
        return SymbolicShape(TensorVariable(mention(from_size(size), [x]), weak=True) for size in x.shape)

    @property
    def size(self) -> TensorVariable:
        return _Size(self.shape.prod()._value, weak=True) if self.ndim else self.shape.prod()

    @property
    def T(self) -> TensorVariable:
        return self.transpose()

    @property
    def mT(self) -> TensorVariable:
        return self.swapaxes(-1, -2)

    @property
    def at(self) -> tensor._indexing.At:
        """``x.at[key].set(y)`` and ``x.at[key].add(y)`` give a changed copy, as in JAX."""
        return tensor._indexing.At(self)

    def reshape(self, *shape: Any, ndim: int | None = None) -> TensorVariable:
        return tensor.reshape(self, _unpacked(shape), ndim=ndim)

    def transpose(self, *axes: Any) -> TensorVariable:
        return tensor.transpose(self, _unpacked(axes) if axes and axes[0] is not None else None)

    def dimshuffle(self, *pattern: Any) -> TensorVariable:
        """Reorder axes. ``"x"`` adds an axis of length 1, and one that is left out must have that length."""
        pattern = _unpacked(pattern)
        kept = [axis for axis in pattern if axis != "x"]
        dropped = [axis for axis in range(self.ndim) if axis not in kept]
        ordered = self.transpose([*kept, *dropped]).squeeze(tuple(range(len(kept), self.ndim)))
        return tensor.expand_dims(ordered, [at for at, axis in enumerate(pattern) if axis == "x"])

    def copy(self, name: str | None = None) -> TensorVariable:
        """The same value as a new variable."""
        result = TensorVariable(self._value, weak=self._weak)
        result.name = name
        return result

    def eval(self, inputs: Mapping[TensorVariable, Any] | None = None) -> Array:
        """Compile and run, given a value for each input.

        >>> x = T.vector("x")
        >>> (x * 2).eval({x: [1, 2]}).tolist()
        [2.0, 4.0]
        """
        inputs = inputs or {}
        compiled = vars(self).setdefault("_compiled", {})
        key = (*(getattr(x, "_value", x) for x in inputs), repr(config))
        if key not in compiled:
            compiled[key] = services.function(list(inputs), self, on_unused_input="ignore")
        result: Array = compiled[key](*inputs.values())
        return result

    astype = _method("cast")
    flatten, ravel, squeeze, swapaxes = map(_method, ("flatten", "ravel", "squeeze", "swapaxes"))
    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin, all, any = map(_method, ("max", "min", "argmax", "argmin", "all", "any"))
    cumsum, dot, clip, round, repeat, take = map(
        _method, ("cumsum", "dot", "clip", "round", "repeat", "take")
    )
    diagonal, trace, cumprod, argsort = map(_method, ("diagonal", "trace", "cumprod", "argsort"))
    exp, log, sqrt, tanh = map(_method, ("exp", "log", "sqrt", "tanh"))
    zeros_like, ones_like = map(_method, ("zeros_like", "ones_like"))

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("power")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__ = _operators("left_shift")
    __rshift__, __rrshift__ = _operators("right_shift")
    __lt__, __gt__ = _operators("less")[0], _operators("greater")[0]
    __le__, __ge__ = _operators("less_equal")[0], _operators("greater_equal")[0]
    __round__ = _method("round")
    __neg__, __pos__, __abs__, __invert__ = map(_method, ("negative", "positive", "absolute", "invert"))

    def __divmod__(self, other: Any) -> tuple[TensorVariable, TensorVariable]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[TensorVariable, TensorVariable]:
        return other // self, other % self

    def __eq__(self, other: object) -> TensorVariable:  # type: ignore[override]
        return _Comparison(self, other, equal=True) if _is_operand(other) else NotImplemented

    def __ne__(self, other: object) -> TensorVariable:  # type: ignore[override]
        return _Comparison(self, other, equal=False) if _is_operand(other) else NotImplemented

    def __getitem__(self, key: Any) -> TensorVariable:
        return tensor._indexing.Subtensor(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("a variable cannot be changed; use `x = x.at[key].set(value)` or `T.set_subtensor`")

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a scalar variable has no length")
        if not isinstance(length := self._value.shape[0], int):
            raise TypeError(
                "this variable's length is not known yet; use `x.shape[0]`, or loop with `scan`, "
                "or to unpack it declare the length with `T.specify_shape`"
            )
        return length

    def __iter__(self) -> Iterator[TensorVariable]:
        return iter([self[row] for row in range(len(self))])

    def __index__(self) -> int:
        if (number := self._known_integer()) is None:
            raise TypeError(
                "a symbolic value is not a Python integer; "
                "loop with `scan`, and index an array with `T.as_tensor(array)[i]`" + static_hint(self._value)
            )
        return number

    def __bool__(self) -> bool:
        raise TypeError(
            "a symbolic value is neither true nor false until the function runs; "
            "use `T.where(condition, a, b)` or `se.ifelse` for `if`, and `&`, `|`, `~` for `and`, `or`, `not`"
            + static_hint(self._value)
        )

    def __float__(self) -> float:
        if (number := self._known_integer()) is None:
            raise TypeError(
                "a symbolic value is not a Python number; use T.exp and its like for math.exp"
                + static_hint(self._value)
            )
        return float(number)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        raise TypeError(
            f"{_NOT_AN_ARRAY}; for `np.array([[x, 1]])` write `T.as_tensor([[x, 1]])` or `T.stack`, "
            "and for `series @ x` or `masked + x` write `T.matmul(series, x)` or `T.add(masked, x)`"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """``np.tanh(x)`` is ``T.tanh(x)``. An operator with an ndarray on its left comes here too."""
        name = _SCIPY_NAMES.get(ufunc.__name__, ufunc.__name__)
        if method != "__call__" or options or name not in tensor.__all__:
            raise TypeError(_NOT_AN_ARRAY)
        return getattr(tensor, name)(*operands)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """``np.sum(x)`` is ``T.sum(x)``. Other functions go their usual way, mostly to `__array__`."""
        ours = {"numpy": tensor, "numpy.linalg": tensor.linalg}.get(function.__module__)
        is_ours = ours is not None and function.__name__ in ours.__all__
        return (getattr(ours, function.__name__) if is_ours else function.__wrapped__)(*args, **kwargs)

    if not TYPE_CHECKING:  # or every name would pass for an attribute

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(missing_method(name, tensor.__all__))

    def __copy__(self) -> TensorVariable:
        return self  # it never changes

    def __reduce__(self) -> tuple[Any, ...]:
        return services.reduce_variable(self)

    def __repr__(self) -> str:
        atoms = [(size, as_atom(size)) for size in self._value.shape]
        shape = tuple(n if isinstance(n, int) else a.name if isinstance(a, Dim) else None for n, a in atoms)
        return f"<{self.name or 'variable'}: {self.dtype}, shape {shape}>"

    def _known_integer(self) -> int | None:
        x = self._value
        size = x.as_size() if not x.ndim and x.dtype in INTEGERS else None
        return size if isinstance(size, int) else None


class _Size(TensorVariable):
    """``x.size``, which in PyTorch is a method."""

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("`x.size` is the number of elements; write `x.shape` or `x.shape[axis]`")


class _Comparison(TensorVariable):
    """``a == b``, built only when it is used, so that finding a variable in a list checks no shapes."""

    def __init__(self, a: TensorVariable, b: Any, *, equal: bool) -> None:
        self._operands, self._equal, self._origin, self._weak = (a, b), equal, current_origin(), False
        if not isinstance(b, TensorVariable):
            self._build()

    def _build(self) -> Value:
        with inherit(self._origin):
            compare = tensor.equal if self._equal else tensor.not_equal
            self._value = compare(*self._operands)._value
        return self._value

    def __getattr__(self, name: str) -> Value:
        if name != "_value":
            raise AttributeError(missing_method(name, tensor.__all__))
        return self._build()

    def __bool__(self) -> bool:
        a, b = self._operands
        if isinstance(b, TensorVariable):
            return (a is b) == self._equal
        if isinstance(b, int) and a._weak and (size := a._known_integer()) is not None:
            return (size == b) == self._equal  # a declared size, as in `x.shape == (3, 4)`
        return super().__bool__()


class SymbolicShape(tuple[TensorVariable, ...]):
    """A tuple of sizes that also serves as an int64 vector."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, TensorVariable) and key._known_integer() is None:
            return tensor.as_tensor(self)[key]
        found = super().__getitem__(key)
        return SymbolicShape(found) if isinstance(key, slice) else found

    def prod(self, axis: None = None, out: None = None) -> TensorVariable:
        """The number of elements. ``np.prod`` calls it with these arguments."""
        result = tensor.as_tensor(1)
        for size in self:
            result = result * size
        return result

    def eval(self, inputs: Mapping[TensorVariable, Any] | None = None) -> Array:
        return tensor.as_tensor(self).eval(inputs)


TensorVariable.__module__ = "scanengine.tensor"
