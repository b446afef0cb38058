"""What generated programs use of ``scanengine.tensor``: NumPy's functions, each with its derivative.

Importing this gives `Taped` its operators and methods.
"""

from __future__ import annotations

import math

import numpy as np

from tests.properties.tape import Taped, raw, rounded, unbroadcast, wide

# Elementwise functions. A rule takes the result's cotangent, the result and the operands.


def _elementwise(function, *rules, exact=False, magnitude=None):
    """An `exact` function only moves numbers about. `magnitude` of the operands scales its error."""

    def apply(*operands):
        arrays = raw(operands)
        array = function(*arrays)
        if not exact:
            array = rounded(array, arrays, magnitude and (lambda: magnitude(*arrays)))

        def vjp(rule, x):
            return lambda g: unbroadcast(rule(g, result, *operands), x.shape)

        result = Taped(array, [(x, vjp(rule, x)) for x, rule in zip(operands, rules, strict=False) if rule])
        return result

    return apply


def _flat(function):
    return _elementwise(function, exact=True)


def _in_float64(function):
    return lambda x: np.asarray(function(wide(x))).astype(x.dtype)


def _extremum(function):
    def share(g, z, own, other):
        return where(own == z, where(other == z, 0.5 * g, g), 0)

    return _elementwise(function, share, lambda g, z, x, y: share(g, z, y, x), magnitude=lambda *_: 0)


def _of_terms(x, y):
    return np.abs(x) + np.abs(y)


def _power_by_base(g, z, x, y):
    return g * 0 if isinstance(y, int) and y == 0 else g * y * x ** (y - 1)


add = _elementwise(np.add, lambda g, *_: g, lambda g, *_: g, magnitude=_of_terms)
subtract = _elementwise(np.subtract, lambda g, *_: g, lambda g, *_: -g, magnitude=_of_terms)
multiply = _elementwise(np.multiply, lambda g, z, x, y: g * y, lambda g, z, x, y: g * x)
divide = _elementwise(np.divide, lambda g, z, x, y: g / y, lambda g, z, x, y: -g * z / y)
power = _elementwise(np.power, _power_by_base, lambda g, z, x, y: g * z * log(x))
remainder = _elementwise(np.remainder, lambda g, *_: g)
negative = _elementwise(np.negative, lambda g, *_: -g, exact=True)
absolute = _elementwise(np.absolute, lambda g, z, x: g * sign(x))
maximum, minimum = _extremum(np.maximum), _extremum(np.minimum)
where = _elementwise(
    np.where, None, lambda g, z, c, *_: where(c, g, 0), lambda g, z, c, *_: where(c, 0, g), exact=True
)
exp = _elementwise(np.exp, lambda g, z, x: g * z)
expm1 = _elementwise(np.expm1, lambda g, z, x: g * exp(x))
log = _elementwise(np.log, lambda g, z, x: g / x)
log1p = _elementwise(np.log1p, lambda g, z, x: g / (1 + x))
sqrt = _elementwise(np.sqrt, lambda g, z, x: g / (2 * z))
sin = _elementwise(np.sin, lambda g, z, x: g * cos(x))
cos = _elementwise(np.cos, lambda g, z, x: -g * sin(x))
tanh = _elementwise(np.tanh, lambda g, z, x: g * (1 - z * z))
arctan = _elementwise(np.arctan, lambda g, z, x: g / (1 + x * x))
arctan2 = _elementwise(
    np.arctan2, lambda g, z, y, x: g * x / (x * x + y * y), lambda g, z, y, x: -g * y / (x * x + y * y)
)
logaddexp = _elementwise(
    np.logaddexp, lambda g, z, x, y: g * sigmoid(x - y), lambda g, z, x, y: g * sigmoid(y - x)
)
sigmoid = _elementwise(_in_float64(lambda x: 1 / (1 + np.exp(-x))), lambda g, z, x: g * z * (1 - z))
softplus = _elementwise(_in_float64(lambda x: np.logaddexp(x, 0)), lambda g, z, x: g * sigmoid(x))
erf = _elementwise(
    _in_float64(np.vectorize(math.erf, otypes=[float])),
    lambda g, z, x: g * exp(-x * x) * (2 / math.sqrt(math.pi)),
)
floor, sign, rint, equal, isnan, isfinite, ones_like, zeros_like = map(
    _flat, [np.floor, np.sign, np.rint, np.equal, np.isnan, np.isfinite, np.ones_like, np.zeros_like]
)


def relu(x):
    return where(x <= 0, 0, x)


def clip(x, low, high):
    return where(x < low, low, where(x > high, high, x))


def astype(x, dtype):
    return x if x.dtype == dtype else Taped(x.array.astype(dtype), [(x, lambda g: g)])


# Making and moving.


def zeros(shape, dtype):
    return Taped(np.zeros(shape, dtype))


def ones(shape, dtype):
    return Taped(np.ones(shape, dtype))


def arange(count):
    return Taped(np.arange(int(count)))


def broadcast_to(x, shape):
    return Taped(np.broadcast_to(x.array, [int(n) for n in shape]), [(x, lambda g: unbroadcast(g, x.shape))])


def reshape(x, shape):
    return Taped(x.array.reshape(shape), [(x, lambda g: reshape(g, x.shape))])


def transpose(x, axes):
    return Taped(x.array.transpose(axes), [(x, lambda g: transpose(g, np.argsort(axes)))])


def _along(axis, key):
    return (*[slice(None)] * axis, key)


def stack(parts, axis):
    parents = [(x, lambda g, at=at: g[_along(axis, at)]) for at, x in enumerate(parts)]
    return Taped(np.stack([x.array for x in parts], axis), parents)


def concatenate(parts, axis):
    ends = np.cumsum([x.shape[axis] for x in parts])
    keys = [_along(axis, slice(end - x.shape[axis], end)) for x, end in zip(parts, ends, strict=True)]
    parents = [(x, lambda g, key=key: g[key]) for x, key in zip(parts, keys, strict=True)]
    return Taped(np.concatenate([x.array for x in parts], axis), parents)


def _index(x, key):
    return Taped(x.array[raw(key)], [(x, lambda g: inc_subtensor((zeros(x.shape, "float64"), key), g))])


class _Target:
    """``x.at[key]`` stands for the ``x[key]`` that `set_subtensor` and `inc_subtensor` are given."""

    def __init__(self, base):
        self._base = base

    def __getitem__(self, key):
        return self._base, key


def inc_subtensor(target, new):
    base, key = target
    total, added = np.array(wide(base.array)), np.zeros(base.shape, wide(base.array).dtype)
    np.add.at(added, raw(key), np.broadcast_to(new.array, total[raw(key)].shape))
    total[raw(key)] = rounded((total + added)[raw(key)], ())
    parents = [(base, lambda g: g), (new, lambda g: unbroadcast(g[key], new.shape))]
    return Taped(total.astype(base.dtype), parents)


def set_subtensor(target, new):
    base, key = target
    changed = base.array.copy()
    changed[raw(key)] = new.array

    def by_new(g):
        """Of the writes to one element, only the last counts."""
        part, last = g[key], np.zeros(base.shape, int)
        last[raw(key)] = order = np.arange(part.array.size).reshape(part.shape)
        return unbroadcast(where(last[raw(key)] == order, part, 0), new.shape)

    return Taped(changed, [(base, lambda g: set_subtensor((g, key), Taped(0.0))), (new, by_new)])


# Sums and products.


def _sum_of(function, *operands):
    """A `function` that adds terms up, in float64 if they are floats."""
    dtype, arrays = np.result_type(*operands), [wide(x) for x in operands]
    total = rounded(function(*arrays), arrays, lambda: np.sqrt(function(*map(np.square, arrays))))
    return total.astype(dtype)


def _kept(reduced, x, axis):
    """`reduced` with the axes of `x` that it has lost, of length 1."""
    axes = range(x.ndim) if axis is None else np.atleast_1d(axis) % x.ndim
    return reshape(reduced, [1 if at in axes else size for at, size in enumerate(x.shape)])


def _reduction(reduce):
    return lambda x, axis=None, keepdims=False, **options: (
        _kept(reduce(x, axis, **options), x, axis) if keepdims else reduce(x, axis, **options)
    )


@_reduction
def _total(x, axis, dtype=None):
    if x.dtype.kind != "f":
        return Taped(x.array.sum(axis, dtype))
    array = _sum_of(lambda terms: terms.sum(axis), x.array)
    return Taped(array, [(x, lambda g: broadcast_to(_kept(g, x, axis), x.shape))])


@_reduction
def _product(x, axis):
    """Of factors that are not 0."""
    array = rounded(wide(x.array).prod(axis), [x.array]).astype(x.dtype)
    result = Taped(array, [(x, lambda g: _kept(g * result, x, axis) / x)])
    return result


def _extreme(function):
    def reduce(x, axis):
        def vjp(g):
            wins = astype(x == _kept(result, x, axis), "float64")
            return _kept(g, x, axis) * wins / wins.sum(axis, keepdims=True)

        result = Taped(rounded(function(x.array, axis), [x.array], lambda: 0), [(x, vjp)])
        return result

    return _reduction(reduce)


def _composed(function):
    """A `function` of several operations, whose intermediate results are float64."""
    return lambda x, *args, **options: astype(function(astype(x, "float64"), *args, **options), x.dtype)


@_composed
def _mean(x, axis, keepdims=False):
    return x.sum(axis, keepdims) / x.shape[axis]


@_composed
def _variance(x, axis, keepdims=False):
    return ((x - x.mean(axis, keepdims=True)) ** 2).mean(axis, keepdims)


@_composed
def logsumexp(x, axis):
    largest = x.array.max(axis)
    shift = Taped(np.where(np.isfinite(largest), largest, 0))
    return log(exp(x - _kept(shift, x, axis)).sum(axis)) + shift


@_composed
def log_softmax(x, axis):
    shifted = x - Taped(x.array.max(axis, keepdims=True))
    return shifted - log(exp(shifted).sum(axis, keepdims=True))


@_composed
def softmax(x, axis):
    return exp(log_softmax(x, axis))


def cumsum(x, axis, dtype=None):
    if x.dtype.kind != "f":
        return Taped(x.array.cumsum(axis, dtype))
    flip = _along(axis, slice(None, None, -1))
    array = _sum_of(lambda terms: terms.cumsum(axis), x.array)
    return Taped(array, [(x, lambda g: cumsum(g[flip], axis)[flip])])


def matmul(a, b):
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    parents = [(a, lambda g: unbroadcast(g @ b.mT, a.shape)), (b, lambda g: unbroadcast(a.mT @ g, b.shape))]
    return Taped(_sum_of(np.matmul, a.array, b.array), parents)


# Operators and methods.

_OPERATORS = {
    **{"add": add, "sub": subtract, "mul": multiply, "truediv": divide, "pow": power, "mod": remainder},
    **{"and": _flat(np.bitwise_and), "or": _flat(np.bitwise_or), "xor": _flat(np.bitwise_xor)},
    **{"floordiv": _flat(np.floor_divide), "lshift": _flat(np.left_shift), "rshift": _flat(np.right_shift)},
}
_METHODS = {
    **{f"__{name}__": function for name, function in _OPERATORS.items()},
    **{f"__r{name}__": lambda x, y, f=function: f(y, x) for name, function in _OPERATORS.items()},
    **{"__lt__": _flat(np.less), "__le__": _flat(np.less_equal), "__eq__": equal},
    **{"__gt__": _flat(np.greater), "__ge__": _flat(np.greater_equal), "__ne__": _flat(np.not_equal)},
    **{"__neg__": negative, "__abs__": absolute, "__invert__": _flat(np.invert)},
    **{"__matmul__": matmul, "__getitem__": _index, "at": property(_Target)},
    **{"astype": astype, "reshape": reshape, "transpose": transpose},
    **{"sum": _total, "prod": _product, "mean": _mean, "var": _variance},
    **{"max": _extreme(np.max), "min": _extreme(np.min)},
    **{"any": _flat(np.any), "argmax": _flat(np.argmax), "argmin": _flat(np.argmin)},
    "T": property(lambda x: transpose(x, [*range(x.ndim)][::-1])),
    "mT": property(lambda x: transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])),
}
for _name, _method in _METHODS.items():
    setattr(Taped, _name, _method)
