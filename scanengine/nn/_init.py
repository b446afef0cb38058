"""The functions of `init`."""

from __future__ import annotations

import math
from statistics import NormalDist
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

import scanengine as se
from scanengine.nn import _random
from scanengine.nn._arguments import choice, is_float, non_negative

Filled = TypeVar("Filled", se.SharedVariable, NDArray[Any])
Generator: TypeAlias = np.random.Generator | None

_LINEAR = ("linear", "sigmoid", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)))
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def _array_of(tensor: Any) -> NDArray[Any]:
    if isinstance(tensor, se.SharedVariable):
        return tensor.get_value()
    if not isinstance(tensor, np.ndarray):
        raise TypeError(
            f"an initialiser fills a shared variable or a NumPy array, not {tensor!r}; "
            "to fill a part, change it in the array from get_value(), and pass that to set_value()"
        )
    return tensor


def _filled(tensor: Filled, values: ArrayLike) -> Filled:
    (array := _array_of(tensor))[...] = values
    if isinstance(tensor, se.SharedVariable):
        tensor.set_value(array, borrow=True)
    return tensor


def _to_draw(tensor: Any, generator: Generator) -> tuple[np.random.Generator, tuple[int, ...]]:
    if not is_float(array := _array_of(tensor)):
        raise TypeError(f"random initial values are floats, and cannot fill an array of {array.dtype}")
    if not isinstance(generator, np.random.Generator | None):
        raise TypeError(f"generator must be a numpy.random.Generator, not {generator!r}")
    return generator or _random.generator(), array.shape


def _matrix_shape(tensor: Any) -> tuple[int, ...]:
    if len(shape := _array_of(tensor).shape) < 2:
        raise ValueError(f"this initialiser needs at least two axes, but the shape is {shape}")
    return shape


def _fans(tensor: Any) -> dict[str, int]:
    outputs, inputs, *window = _matrix_shape(tensor)
    return {"fan_in": max(inputs * math.prod(window), 1), "fan_out": max(outputs * math.prod(window), 1)}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance through a `nonlinearity`. `param` is the slope of a leaky ReLU."""
    if choice("nonlinearity", nonlinearity, (*_GAINS, "leaky_relu")) in _GAINS:
        return _GAINS[nonlinearity]
    return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))


def constant_(tensor: Filled, val: float) -> Filled:
    return _filled(tensor, val)


def zeros_(tensor: Filled) -> Filled:
    return _filled(tensor, 0)


def ones_(tensor: Filled) -> Filled:
    return _filled(tensor, 1)


def eye_(tensor: Filled) -> Filled:
    if len(shape := _array_of(tensor).shape) != 2:
        raise ValueError(f"eye_ fills a matrix, but the shape is {shape}")
    return _filled(tensor, np.eye(shape[0], shape[1]))


def uniform_(tensor: Filled, a: float = 0.0, b: float = 1.0, generator: Generator = None) -> Filled:
    source, shape = _to_draw(tensor, generator)
    return _filled(tensor, a + non_negative("b - a", b - a) * source.random(shape))


def normal_(tensor: Filled, mean: float = 0.0, std: float = 1.0, generator: Generator = None) -> Filled:
    source, shape = _to_draw(tensor, generator)
    return _filled(tensor, source.normal(mean, non_negative("std", std), shape))


def trunc_normal_(
    tensor: Filled,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator = None,
) -> Filled:
    """Normal values that lie between `a` and `b`, which do not scale with `std`."""
    if not (std > 0 and a <= b):
        raise ValueError(f"trunc_normal_ needs std > 0 and a <= b, but they are {std}, {a} and {b}")
    source, shape = _to_draw(tensor, generator)
    side = -1 if a > mean else 1  # the distribution function keeps its digits only in the lower tail
    low, high = sorted(math.erfc(side * (mean - end) / (std * math.sqrt(2))) / 2 for end in (a, b))
    fractions = np.clip(source.uniform(low, high, shape), 1e-300, 1 - 1e-16)
    standard = np.vectorize(NormalDist().inv_cdf, otypes=[float])(fractions)
    return _filled(tensor, np.clip(mean + side * std * standard, a, b))


def _xavier_deviation(tensor: Any, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(tensor).values()))


def xavier_uniform_(tensor: Filled, gain: float = 1.0, generator: Generator = None) -> Filled:
    """With the variance ``gain**2 * 2 / (fan_in + fan_out)`` (Glorot and Bengio, 2010)."""
    bound = math.sqrt(3) * _xavier_deviation(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Filled, gain: float = 1.0, generator: Generator = None) -> Filled:
    """With the variance of `xavier_uniform_`."""
    return normal_(tensor, 0, _xavier_deviation(tensor, gain), generator)


def _kaiming_deviation(tensor: Any, slope: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(tensor)
    return calculate_gain(nonlinearity, slope) / math.sqrt(fans[choice("mode", mode, tuple(fans))])


def kaiming_uniform_(
    tensor: Filled,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator = None,
) -> Filled:
    """With the variance ``calculate_gain(nonlinearity, a)**2 / fan`` (He and others, 2015)."""
    bound = math.sqrt(3) * _kaiming_deviation(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Filled,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator = None,
) -> Filled:
    """With the variance of `kaiming_uniform_`."""
    return normal_(tensor, 0, _kaiming_deviation(tensor, a, mode, nonlinearity), generator)


def orthogonal_(tensor: Filled, gain: float = 1, generator: Generator = None) -> Filled:
    """`gain` times a matrix whose rows, or else columns, are orthonormal. Later axes count as columns."""
    rows, *rest = _matrix_shape(tensor)
    source, shape = _to_draw(tensor, generator)
    columns = math.prod(rest)
    q, r = np.linalg.qr(source.normal(size=(max(rows, columns), min(rows, columns))))
    q *= np.sign(r.diagonal())  # or the signs would be those that the factorisation prefers
    return _filled(tensor, gain * (q.T if rows < columns else q).reshape(shape))
