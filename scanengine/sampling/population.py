"""Choosing among the positions along one axis of an array."""

from __future__ import annotations

import math

from scanengine import tensor as T
from scanengine.graph.dtypes import FLOAT64, INDEX
from scanengine.graph.sizes import Size, less, product
from scanengine.ops import order
from scanengine.ops.elementwise import cast
from scanengine.ops.gather import gather
from scanengine.ops.leaves import from_size
from scanengine.ops.movement import assume, reshape
from scanengine.sampling.bits import WORD, Key
from scanengine.sampling.continuous import exponential
from scanengine.sampling.draw import Draw, as_categories, check_range
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor import TensorVariable
from scanengine.tensor._convert import TensorLike, as_tensor, finish, to_axis, to_shape


class Population:
    """An array, or an integer that stands for its `arange`."""

    def __init__(self, name: str, given: TensorLike, axis: int) -> None:
        self._x = as_tensor(given)._value
        self._checks = Checks(name, self._x)
        self._axis = to_axis(self._checks, axis, max(self._x.ndim, 1))
        self.count: Size = self._x.shape[self._axis] if self._x.ndim else to_shape(self._checks, given)[0]

    def at(self, positions: TensorVariable) -> TensorVariable:
        found = gather(self._x, self._axis, [positions._value]) if self._x.ndim else positions._value
        return finish(self._checks, found)

    def weights(self, draw: Draw, p: TensorLike) -> TensorVariable:
        """`p` in float64, where a negative entry counts as 0."""
        check_range("p", p, 0, math.inf)
        weights = T.maximum(as_categories("choice", p), 0)
        weights = T.specify_shape(weights, [TensorVariable(from_size(self.count))], name="the p of choice")
        draw.forbid(~((weights.sum() > 0) & T.isfinite(weights.sum())), "the sum of p is 0, infinite or NaN")
        return TensorVariable(assume(weights._value, (self.count,)))

    def _demand(self, wanted: Size, is_too_many: Size) -> None:
        self._checks.forbid(
            is_too_many, Code.TOO_FEW, (wanted, self.count), [self._axis] * bool(self._x.ndim)
        )

    def with_replacement(self, draw: Draw, key: Key, weights: TensorVariable | None) -> TensorVariable:
        self._demand(wanted := product(draw.shape), less(self.count, 1) * less(0, wanted))
        if weights is None:
            return TensorVariable(cast(key.up_to(draw.shape, cast(from_size(self.count - 1), WORD)), INDEX))
        below, fractions = T.cumsum(weights), TensorVariable(key.fractions(draw.shape, FLOAT64))
        return T.searchsorted(below / below.max(), fractions, "right")

    def without_replacement(self, draw: Draw, key: Key, weights: TensorVariable | None) -> TensorVariable:
        """Those that come first in a race, in which each runs at the rate of its weight."""
        self._demand(wanted := product(draw.shape), less(self.count, wanted))
        times = exponential(key, (self.count,))
        if weights is not None:
            is_too_few = (weights > 0).sum() < TensorVariable(from_size(wanted))
            draw.forbid(is_too_few, "p has fewer positive entries than are drawn without replacement")
        speeds = -times if weights is None else T.log(weights) - T.log(times)
        return TensorVariable(reshape(order.top_k(speeds._value, wanted), draw.shape))
