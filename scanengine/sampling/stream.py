"""`RandomStream`, and its distributions."""

from __future__ import annotations

import copy
import math
import operator
from typing import Any

import numpy as np

from scanengine import tensor as T
from scanengine.autodiff.gradients import disconnected_grad
from scanengine.graph.dtypes import DTYPES, FLOAT64, FLOATS, INDEX, integer_range
from scanengine.graph.sizes import Shape
from scanengine.graph.tracing import traced_loops
from scanengine.ops.elementwise import cast, elementwise
from scanengine.ops.movement import assume, reshape, stretch
from scanengine.sampling import continuous, counts
from scanengine.sampling.bits import WORD, Key
from scanengine.sampling.draw import (
    Draw,
    as_bound,
    as_categories,
    as_trials,
    check_covariance,
    check_positive,
    check_range,
    float_dtype,
)
from scanengine.sampling.intervals import between
from scanengine.sampling.population import Population
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor import TensorVariable
from scanengine.tensor._convert import TensorLike, finish, holds_variables, literal_in, operand, to_dtype
from scanengine.tensor._shared import shared

_MOST_EVENTS = 9e18
"""Above this mean, a Poisson count might not fit int64."""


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
        draw = Draw("uniform", size, low := operand(low), high := operand(high))
        result = float_dtype(dtype, low, high)
        for name, end in ends.items():
            check_range(name, end, -(largest := DTYPES[result].most), largest)
        fractions = TensorVariable(self._key().fractions(draw.shape, result))
        if (literal_in(low), literal_in(high)) != (0, 1):
            fractions = between(fractions, low.astype(FLOAT64), high.astype(FLOAT64))
        return draw.finish(fractions, result)

    def normal(
        self, loc: TensorLike = 0.0, scale: TensorLike = 1.0, size: Any = None, dtype: Any = None
    ) -> TensorVariable:
        """Gaussian floats, differentiable in the mean `loc` and the standard deviation `scale`."""
        check_range("scale", scale, 0, math.inf)
        draw = Draw("normal", size, loc := operand(loc), scale := operand(scale))
        return draw.finish(
            loc + scale * continuous.normal(self._key(), draw.shape), float_dtype(dtype, loc, scale)
        )

    def multivariate_normal(
        self,
        mean: TensorLike,
        cov: TensorLike,
        size: Any = None,
        check_valid: str = "warn",
        tol: float = 1e-8,
        *,
        method: str = "svd",
        dtype: Any = None,
    ) -> TensorVariable:
        """Gaussian vectors, ``[*size, n]``, differentiable in ``mean[..., n]`` and ``cov[..., n, n]``.

        `cov` may be singular. One that is not positive semidefinite gives NaN, and `check_valid` says what
        else happens if it is made of numbers. Every `method` takes a Cholesky factor.
        """
        check_covariance(cov, check_valid, tol, method)
        mean, cov = operand(mean), operand(cov)
        checks = Checks("multivariate_normal", mean._value, cov._value)
        if mean.ndim < 1 or cov.ndim < 2:
            checks.refuse(Code.RANK)
        *_, n = mean._value.shape
        for axis in (cov.ndim - 2, cov.ndim - 1):
            checks.equal(n, cov._value.shape[axis], Code.INNER_SIZES, (mean.ndim - 1, axis))
        square = finish(checks, assume(cov._value, (*cov._value.shape[:-2], n, n)))
        draw = Draw("multivariate_normal", size, mean.sum(-1), square.sum((-2, -1)))
        standard, root = (
            continuous.normal(self._key(), (*draw.shape, n)),
            continuous.semidefinite_root(square),
        )
        noise = (standard[..., None, :] @ root.mT)[..., 0, :]
        return draw.finish(mean + noise, float_dtype(dtype, mean, cov))

    def exponential(self, scale: TensorLike = 1.0, size: Any = None, dtype: Any = None) -> TensorVariable:
        """Waiting times, differentiable in their mean `scale`."""
        check_range("scale", scale, 0, math.inf)
        draw = Draw("exponential", size, scale := operand(scale))
        return draw.finish(scale * continuous.exponential(self._key(), draw.shape), float_dtype(dtype, scale))

    def gamma(
        self, shape: TensorLike, scale: TensorLike = 1.0, size: Any = None, dtype: Any = None
    ) -> TensorVariable:
        """Floats whose mean is ``shape * scale``, differentiable in `scale` alone."""
        check_range("shape", shape, 0, math.inf)
        check_range("scale", scale, 0, math.inf)
        draw = Draw("gamma", size, shape := operand(shape), scale := operand(scale))
        standard = T.exp(draw.fixed("shape", shape, self._log_gamma))
        return draw.finish(scale * standard, float_dtype(dtype, shape, scale))

    def beta(self, a: TensorLike, b: TensorLike, size: Any = None, dtype: Any = None) -> TensorVariable:
        """Floats in ``[0, 1]`` whose mean is ``a / (a + b)``. They cannot be differentiated."""
        check_positive("a", a)
        check_positive("b", b)
        draw = Draw("beta", size, a := operand(a), b := operand(b))
        log_odds = draw.fixed("a", a, self._log_gamma) - draw.fixed("b", b, self._log_gamma)
        return draw.finish(T.sigmoid(log_odds), float_dtype(dtype, a, b))

    def standard_t(self, df: TensorLike, size: Any = None, dtype: Any = None) -> TensorVariable:
        """Student's t with `df` degrees of freedom. It cannot be differentiated."""

        def deviation(df: TensorVariable) -> TensorVariable:
            return T.where(df == math.inf, 1, T.exp((T.log(df / 2) - self._log_gamma(df / 2)) / 2))

        check_positive("df", df)
        draw = Draw("standard_t", size, df := operand(df))
        drawn = continuous.normal(self._key(), draw.shape) * draw.fixed("df", df, deviation)
        return draw.finish(drawn, float_dtype(dtype, df))

    def integers(
        self,
        low: TensorLike,
        high: TensorLike = None,
        size: Any = None,
        dtype: Any = "int64",
        endpoint: bool = False,
    ) -> TensorVariable:
        """Integers in ``[low, high)``, or ``[0, low)`` if there is no `high`. `endpoint` includes the end."""
        low, high = (0, low) if high is None else (low, high)
        if (result := to_dtype(dtype)) in FLOATS:
            raise TypeError(f"integers gives integers, not {result}")
        first, last = as_bound("low", low, 0), as_bound("high", high, 0 if endpoint else -1)
        draw, (least, most) = Draw("integers", size, first, last), integer_range(result)
        is_known = not holds_variables([low, high])
        if is_known and np.any(np.greater(low, high) if endpoint else np.greater_equal(low, high)):
            raise ValueError(f"there is no integer from {low} {'to' if endpoint else 'below'} {high}")
        if is_known and (np.any(np.less(low, least)) or np.any(np.greater(high, most + (not endpoint)))):
            raise ValueError(f"the integers from {low} to {high} do not fit {result}")
        if not is_known:
            draw.forbid(first > last if endpoint else first >= high, "the range is empty")
            draw.forbid((first < least) | (last > most), f"the range does not fit {result}")
        start, end = (TensorVariable(cast(x._value, WORD)) for x in (first, last))
        span = stretch((end - start)._value, draw.shape)
        return draw.finish(start + TensorVariable(self._key().up_to(draw.shape, span)), result)

    def poisson(self, lam: TensorLike = 1.0, size: Any = None, dtype: Any = "int64") -> TensorVariable:
        """Counts whose mean is `lam`."""
        check_range("lam", lam, 0, _MOST_EVENTS)
        is_symbolic = holds_variables(lam)
        draw = Draw("poisson", size, lam := operand(lam))
        lam = disconnected_grad(lam.astype(FLOAT64))
        if is_symbolic:
            draw.forbid(~((lam >= 0) & (lam <= _MOST_EVENTS)), "lam is negative, too large or NaN")
        return draw.finish_counts(counts.poisson(self._key(), draw.spread(lam)), dtype)

    def binomial(
        self, n: TensorLike = 1, p: TensorLike = 0.5, size: Any = None, dtype: Any = "int64"
    ) -> TensorVariable:
        """How many of `n` trials succeed, if each does with probability `p`."""
        check_range("p", p, 0, 1)
        is_symbolic = holds_variables(p)
        draw = Draw("binomial", size, n := as_trials(n), p := operand(p))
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
        check_range("pvals", pvals, 0, math.inf)
        weights = T.maximum(as_categories("multinomial", pvals), 0)
        draw = Draw("multinomial", size, n := as_trials(n), largest := weights.max(-1))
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
        logits = as_categories("categorical", logits)
        draw = Draw("categorical", size, largest := logits.max(-1))
        draw.forbid(~(largest > -math.inf), "logits has a row with a NaN, or with only -inf")
        is_largest = logits == largest[..., None]
        weights = T.exp(T.where(is_largest, 0, logits) - T.where(is_largest, 0, largest[..., None]))
        return draw.finish_counts(self._choose(weights, draw.shape), dtype)

    def choice(
        self,
        a: TensorLike,
        size: Any = None,
        replace: bool = True,
        p: TensorLike = None,
        axis: int = 0,
        shuffle: bool = True,
    ) -> TensorVariable:
        """Elements of `a` along `axis`, or of ``arange(a)`` for an integer. `size` takes that axis's place.

        `p` has their probabilities, and is scaled to sum to 1. The order is always random.
        """
        population, draw = Population("choice", a, axis), Draw("choice", () if size is None else size)
        weights = None if p is None else population.weights(draw, p)
        choose = population.with_replacement if replace else population.without_replacement
        return population.at(draw.finish(choose(draw, self._key(), weights), INDEX))

    def permutation(self, x: TensorLike, axis: int = 0) -> TensorVariable:
        """`x` shuffled along `axis`, or ``arange(x)`` shuffled for an integer."""
        population = Population("permutation", x, axis)
        return population.at(T.argsort(TensorVariable(self._key().integers((population.count,), 63))))

    def _log_gamma(self, shape: TensorVariable) -> TensorVariable:
        return continuous.log_gamma(self._key(), shape)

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


RandomStream.__module__ = "scanengine"  # the path that pickles keep
__test__ = {"RandomStream": RandomStream}  # which would hide its example from doctest
