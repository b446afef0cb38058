"""`RandomStream`, and its distributions."""

from __future__ import annotations

import copy
import math
import operator
from typing import Any

import numpy as np

from scanengine import tensor as T
from scanengine.autodiff.gradients import disconnected_grad
from scanengine.graph.dtypes import DTYPES, FLOAT64, FLOATS, INTEGERS, DType
from scanengine.graph.sizes import Shape
from scanengine.graph.tracing import traced_loops
from scanengine.ops.annotations import mention
from scanengine.ops.elementwise import common_shape, elementwise
from scanengine.ops.leaves import from_size
from scanengine.ops.movement import assume, reshape, stretch
from scanengine.sampling import counts
from scanengine.sampling.bits import WORD, Key
from scanengine.sampling.intervals import between
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor import TensorVariable
from scanengine.tensor._convert import (
    TensorLike,
    common_dtype,
    holds_variables,
    literal_in,
    operand,
    to_dtype,
    to_shape,
)
from scanengine.tensor._shared import shared

_FEW_TRIALS = 8
"""Up to this many trials, each is drawn by itself and no loop is needed."""
_NORMAL_GRID = 2.0**-30
"""Rounding to this hides the last places of log and cos, in which devices differ."""


class RandomStream:
    """A source of random arrays. Each call of a function, and each step of a loop, draws afresh.

    The numbers depend on the seed, on how many draws were written before, and on how many calls
    have read the stream; not on the device. A gradient sees the draws of its forward pass.
    Parameters broadcast to `size`, which is by default their own common shape.

    >>> coin = se.function([], se.RandomStream(0).binomial(1, 0.5, size=1000))
    >>> bool(450 < coin().sum() < 550), bool((coin() == coin()).all())
    (True, False)
    """

    _spawned = 0
    """How many streams it has spawned since it was seeded."""

    def __init__(self, seed: int | None = None) -> None:
        self._counter = shared(np.zeros((), WORD), name="random stream")
        self._counter._storage.default_update = elementwise("add", self._counter._value, 1)
        self._draws = 0
        self.seed(seed)

    def seed(self, seed: int | None = None) -> None:
        """Start again from `seed`, in functions that are compiled already too. None asks the system."""
        self._counter.set_value(np.random.SeedSequence(seed).generate_state(1, WORD)[0])
        self._spawned = 0

    def spawn(self, n_children: int) -> list[RandomStream]:
        """New streams that follow from this one, but are independent of it and of all others it spawns.

        Its own draws do not change. A copy or a pickle of a stream, in contrast, repeats its draws.
        """
        if (n_children := operator.index(n_children)) < 0:
            raise ValueError(f"n_children cannot be negative, but is {n_children}")
        first, self._spawned = self._spawned, self._spawned + n_children
        state = int(self._counter.get_value())
        return [RandomStream((1 + number) << 64 | state) for number in range(first, self._spawned)]

    def __copy__(self) -> RandomStream:
        return copy.deepcopy(self)  # or each would advance the other

    def uniform(
        self, low: TensorLike = 0.0, high: TensorLike = 1.0, size: Any = None, dtype: Any = None
    ) -> TensorVariable:
        """Floats in ``[low, high)``, differentiable in both ends."""
        ends = {"low": low, "high": high}
        draw = _Draw("uniform", size, low := operand(low), high := operand(high))
        result = _float_dtype(dtype, low, high)
        for name, end in ends.items():
            _check_range(name, end, -(largest := DTYPES[result].most), largest)
        fractions = TensorVariable(self._key().fractions(draw.shape, result))
        if (literal_in(low), literal_in(high)) != (0, 1):
            fractions = between(fractions, low.astype(FLOAT64), high.astype(FLOAT64))
        return draw.finish(fractions, result)

    def normal(
        self, loc: TensorLike = 0.0, scale: TensorLike = 1.0, size: Any = None, dtype: Any = None
    ) -> TensorVariable:
        """Gaussian floats, differentiable in the mean `loc` and the standard deviation `scale`."""
        _check_range("scale", scale, 0, math.inf)
        draw = _Draw("normal", size, loc := operand(loc), scale := operand(scale))
        key = self._key()
        u, v = (TensorVariable(key.child(each).fractions(draw.shape, FLOAT64)) for each in range(2))
        standard = T.sqrt(-2 * T.log(1 - u)) * T.cos(2 * math.pi * v)
        standard = T.rint(standard / _NORMAL_GRID) * _NORMAL_GRID
        return draw.finish(loc + scale * standard, _float_dtype(dtype, loc, scale))

    def binomial(
        self, n: TensorLike = 1, p: TensorLike = 0.5, size: Any = None, dtype: Any = "int64"
    ) -> TensorVariable:
        """How many of `n` trials succeed, if each does with probability `p`."""
        _check_range("p", p, 0, 1)
        is_symbolic = holds_variables(p)
        draw = _Draw("binomial", size, n := _trials(n), p := operand(p))
        p, few = disconnected_grad(p.astype(FLOAT64)), draw.few_trials(n)
        if is_symbolic:
            draw.forbid(T.isnan(p), "p is NaN")
        if few is None:
            return draw.finish_counts(counts.binomial(self._key(), draw.spread(n), draw.spread(p)), dtype)
        threshold = (T.where(p > 0, T.minimum(p, 1), 0) * 2.0**53).astype("int64")
        successes = TensorVariable(self._key().integers((few, *draw.shape), 53)) < threshold
        return draw.finish(successes.squeeze(0) if few == 1 else successes.sum(0), dtype)

    def multinomial(
        self, n: TensorLike, pvals: TensorLike, size: Any = None, dtype: Any = "int64"
    ) -> TensorVariable:
        """How many of `n` trials fall in each category: shape ``[*size, categories]``.

        The last axis of `pvals` holds the categories' probabilities, which are scaled to sum to 1.
        """
        _check_range("pvals", pvals, 0, math.inf)
        weights = T.maximum(_categories("multinomial", pvals), 0)
        draw = _Draw("multinomial", size, n := _trials(n), largest := weights.max(-1))
        is_scalable = (largest > 0) & T.isfinite(weights.sum(-1))
        draw.forbid(~is_scalable & (n != 0), "pvals has a row whose sum is 0, infinite or NaN")
        categories = weights.shape[-1]
        if (few := draw.few_trials(n)) is None:
            weights = T.broadcast_to(weights, (*(trials := draw.spread(n)).shape, categories))
            return draw.finish_counts(counts.multinomial(self._key(), trials, weights), dtype)
        chosen = self._choose(weights / largest[..., None], (few, *draw.shape))
        return draw.finish(T.equal(chosen[..., None], T.arange(categories)).sum(0), dtype)

    def categorical(self, logits: TensorLike, size: Any = None, dtype: Any = "int64") -> TensorVariable:
        """A position on the last axis of `logits`, drawn with the probabilities ``softmax(logits)``.

        Logits of ``inf`` share all of it. A row that has a NaN, or only ``-inf``, is a `ShapeError`.
        """
        logits = _categories("categorical", logits)
        draw = _Draw("categorical", size, largest := logits.max(-1))
        draw.forbid(~(largest > -math.inf), "logits has a row with a NaN, or with only -inf")
        is_largest = logits == largest[..., None]
        weights = T.exp(T.where(is_largest, 0, logits) - T.where(is_largest, 0, largest[..., None]))
        return draw.finish_counts(self._choose(weights, draw.shape), dtype)

    def _choose(self, weights: TensorVariable, shape: Shape) -> TensorVariable:
        below = T.cumsum(weights, -1)
        fractions = TensorVariable(reshape(self._key().fractions(shape, FLOAT64), (*shape, 1)))
        return (below < (1 - fractions) * below.max(-1, keepdims=True)).sum(-1)

    def _key(self) -> Key:
        """The key of a new draw, at this call and at this step of each loop that is being traced."""
        key = Key(self._counter._value).child(0).child(self._draws)
        self._draws += 1
        for loop in traced_loops():
            key = key.child(loop.step)
        return key


class _Draw:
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


def _float_dtype(asked: Any, *parameters: TensorVariable) -> DType:
    """By default that of the parameters which are typed floats, or else ``floatX``."""
    typed = [x for x in parameters if x._value.is_float and not x._weak]
    dtype = common_dtype(typed) if asked is None and typed else to_dtype(asked)
    if dtype not in FLOATS:
        raise TypeError(f"this distribution gives floats, not {dtype}")
    return dtype


def _check_range(name: str, given: TensorLike, low: float, high: float) -> None:
    """Refuse numbers that are plainly wrong. A symbolic parameter is not known yet."""
    if not holds_variables(given) and not np.all(np.less_equal(low, given) & np.less_equal(given, high)):
        raise ValueError(f"{name} must lie in [{low}, {high}], but is {given}")


def _trials(n: TensorLike) -> TensorVariable:
    _check_range("n", n, 0, math.inf)
    if (trials := operand(n))._value.is_float:
        raise TypeError(f"the number of trials must be an integer, not {trials.dtype}")
    return trials


def _categories(name: str, given: TensorLike) -> TensorVariable:
    x = operand(given)
    if not x.ndim:
        Checks(name, x._value).refuse(Code.RANK)
    return disconnected_grad(x.astype(FLOAT64))


RandomStream.__module__ = "scanengine"  # the path that pickles keep
__test__ = {"RandomStream": RandomStream}  # which would hide its example from doctest
