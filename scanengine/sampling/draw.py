"""The shape and dtype of a draw, and the checks on its parameters."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from scanengine.autodiff.gradients import disconnected_grad
from scanengine.graph.dtypes import FLOAT64, FLOATS, INTEGERS, DType
from scanengine.ops.annotations import mention
from scanengine.ops.custom import refuse_gradient
from scanengine.ops.elementwise import common_shape
from scanengine.ops.leaves import from_size
from scanengine.ops.movement import assume, stretch
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor import TensorVariable, subtract
from scanengine.tensor._convert import TensorLike, common_dtype, holds_variables, operand, to_dtype, to_shape
from scanengine.tensor._narrowing import warn

_NO_COVARIANCE = "cov is not symmetric and positive semidefinite"
_FEW_TRIALS = 8
"""Up to this many trials, each is drawn by itself and no loop is needed."""


class Draw:
    """The shape of one draw, and the demands on its parameters."""

    def __init__(self, name: str, size: Any, *parameters: TensorVariable) -> None:
        values = [x._value for x in parameters]
        checks = Checks(name, *values)
        checks.mention(*values)
        if size is None:
            self.shape = common_shape([x.shape for x in checks.broadcast(values)])
        else:
            self.shape = to_shape(checks, size)
            for value in values:
                checks.fit(value, self.shape)
        self._name = name
        self._checked = [checks.attach(from_size(0))]

    def forbid(self, is_wrong: TensorVariable, reason: str) -> None:
        """Fail where any element `is_wrong`. Integers have no NaN in which to pass a fault on."""
        checks = Checks(f"{self._name}: {reason}")
        checks.forbid(checks.size_from(is_wrong.any().astype("int64")._value), Code.DRAW)
        self._checked.append(checks.attach(from_size(0)))

    def few_trials(self, n: TensorVariable) -> int | None:
        """`n`, if it is known to be small."""
        known = n._known_integer()
        if known is None or known < 0:
            self.forbid(n < 0, "n is negative")
        return known if known is not None and 0 <= known <= _FEW_TRIALS else None

    def fixed(
        self, name: str, parameter: TensorVariable, draw: Callable[[TensorVariable], TensorVariable]
    ) -> TensorVariable:
        """`draw` of a `parameter` that shapes the distribution, and by which it has no derivative."""
        drawn = draw(self.spread(disconnected_grad(parameter)))._value
        reason = (
            f"a draw from {self._name} cannot be differentiated by `{name}`; "
            "pass it through se.disconnected_grad, or differentiate the log-density"
        )
        return TensorVariable(refuse_gradient(drawn, [parameter._value], reason))

    def spread(self, parameter: TensorVariable) -> TensorVariable:
        return TensorVariable(stretch(parameter.astype(FLOAT64)._value, self.shape))

    def finish_counts(self, drawn: TensorVariable, dtype: Any) -> TensorVariable:
        if (result := to_dtype(dtype)) in INTEGERS and result.itemsize < 8:
            self.forbid(drawn > np.int64(np.iinfo(result).max), f"a result does not fit {result}")
        return self.finish(drawn, dtype)

    def finish(self, drawn: TensorVariable, dtype: Any) -> TensorVariable:
        # Arithmetic with the parameters may have spelt the same shape another way.
        shape = (*self.shape, *drawn._value.shape[len(self.shape) :])
        return TensorVariable(mention(assume(drawn.astype(dtype)._value, shape), self._checked))


def float_dtype(asked: Any, *parameters: TensorVariable) -> DType:
    """By default that of the parameters which are typed floats, or else ``floatX``."""
    typed = [x for x in parameters if x._value.is_float and not x._weak]
    dtype = common_dtype(typed) if asked is None and typed else to_dtype(asked)
    if dtype not in FLOATS:
        raise TypeError(f"this distribution gives floats, not {dtype}")
    return dtype


def check_range(name: str, given: TensorLike, low: float, high: float) -> None:
    """Refuse numbers that are plainly wrong. A symbolic parameter is not known yet."""
    if not holds_variables(given) and not np.all(np.less_equal(low, given) & np.less_equal(given, high)):
        raise ValueError(f"{name} must lie in [{low}, {high}], but is {given}")


def check_positive(name: str, given: TensorLike) -> None:
    if not holds_variables(given) and not np.all(np.greater(given, 0)):
        raise ValueError(f"{name} must be positive, but is {given}")


def check_covariance(cov: TensorLike, check_valid: str, tol: float, method: str) -> None:
    if check_valid not in ("warn", "raise", "ignore"):
        raise ValueError(f"check_valid must be 'warn', 'raise' or 'ignore', not {check_valid!r}")
    if method not in ("svd", "eigh", "cholesky"):
        raise ValueError(f"method must be 'svd', 'eigh' or 'cholesky', not {method!r}")
    if check_valid == "ignore" or holds_variables(cov):
        return
    numbers = np.asarray(cov, FLOAT64)
    if numbers.ndim < 2 or numbers.shape[-1] != numbers.shape[-2] or not np.isfinite(numbers).all():
        return
    slack = max(tol, 1e-6 * np.abs(numbers).max(initial=0))
    if np.any(np.abs(numbers - numbers.mT) > slack) or np.any(np.linalg.eigvalsh(numbers) < -slack):
        if check_valid == "raise":
            raise ValueError(_NO_COVARIANCE)
        warn(_NO_COVARIANCE)


def as_bound(name: str, given: TensorLike, offset: int) -> TensorVariable:
    """An end of a range of integers, moved by `offset`. A Python integer may lie just past every dtype."""
    if type(given) is int:
        return operand(given + offset)
    if (bound := operand(given))._value.is_float:
        raise TypeError(f"{name} must be integers, not {bound.dtype}")
    return subtract(bound, -offset)


def as_trials(n: TensorLike) -> TensorVariable:
    check_range("n", n, 0, math.inf)
    if (trials := operand(n))._value.is_float:
        raise TypeError(f"the number of trials must be an integer, not {trials.dtype}")
    return trials


def as_categories(name: str, given: TensorLike) -> TensorVariable:
    x = operand(given)
    if not x.ndim:
        Checks(name, x._value).refuse(Code.RANK)
    return disconnected_grad(x.astype(FLOAT64))
