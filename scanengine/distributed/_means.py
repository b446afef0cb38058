"""Finding what a loss is a mean of, so that a rank with more samples counts for more.

Note [Forms]
    Each value that is made from data is taken as a *core* times some scalars and divided by others.
    Linear work keeps those scalars. Other work on an array is the model's, sample by sample, and
    begins a new core. Other work on a scalar, such as the root of a mean, has no form, and neither
    has anything made from it: no weight would make the average over ranks that of the joined batch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from scanengine.autodiff.reverse import connected
from scanengine.distributed._roles import Roles, is_single, loss_value, values_of
from scanengine.graph.node import Value
from scanengine.graph.walk import ancestors
from scanengine.ops.annotations import Annotation, stop_gradient
from scanengine.ops.control import Cond
from scanengine.ops.elementwise import Elementwise, cast, elementwise, multiply, where
from scanengine.ops.gather import Gather
from scanengine.ops.leaves import Parameter, constant
from scanengine.ops.movement import Broadcast, Reshape, Transpose, reshape
from scanengine.ops.product import MatMul
from scanengine.ops.reduce import CumSum, Reduce
from scanengine.ops.scan import Scan
from scanengine.ops.slices import Concat, Slice
from scanengine.tensor._variable import TensorVariable

_DOUBLE = np.dtype("float64")


def weight_of(loss: TensorVariable, params: Iterable[TensorVariable] = ()) -> TensorVariable | int | None:
    """What `loss` divides its sum by, as a float64 scalar, or None if it is not written as one mean.

    That is the count of samples for ``mean``, and the total of a mask for ``(x * mask).sum() / mask.sum()``.
    Scaling the mean, or adding a penalty to it, changes it at most by a factor that all ranks share.
    For a loss that is that of all ranks already, it is the number 1. `params` tells the model from
    the data where both are shared variables.

    >>> x = T.matrix("x")
    >>> float(se.distributed.weight_of(1 - x.sum(1).mean()).eval({x: np.ones((7, 3), "float32")}))
    7.0
    """
    value = loss_value(loss)
    roles = Roles(value, set(values_of(params)))
    if value not in roles.of_data:
        return None if value in roles.of_counts else 1
    forms = _Forms(roles, value)
    if roles.sums_over_ranks or (form := forms[value]) is None or not (form.has_core and forms.is_mean(form)):
        return None
    weight = elementwise("absolute", elementwise("divide", _product(form.below), _product(form.above)))
    return TensorVariable(stop_gradient(where(elementwise("less", weight, math.inf), weight, 0)))


def _product(scalars: Iterable[Value]) -> Value:
    return functools.reduce(multiply, (cast(reshape(x, ()), _DOUBLE) for x in scalars), constant(1, _DOUBLE))


class _Form(NamedTuple):
    """See Note [Forms]."""

    above: tuple[Value, ...] = ()
    below: tuple[Value, ...] = ()
    has_core: bool = True
    """The reciprocal of a mask's total has none."""

    @property
    def scalars(self) -> tuple[Value, ...]:
        return self.above + self.below


class _Forms(dict[Value, _Form | None]):
    """The form of each value under a loss that is made from data."""

    def __init__(self, roles: Roles, loss: Value) -> None:
        self._roles = roles
        for node in ancestors([loss], bodies=True):
            for value in roles.of_data.intersection(node.outputs):
                self[value] = self._form(value)

    def is_mean(self, form: _Form) -> bool:
        if self._roles.is_static:
            return bool(form.scalars)
        return bool(self._totals(form) or self._counts(form))

    def _totals(self, form: _Form) -> set[Value]:
        return {self._roles.first_alike[x] for x in form.scalars if x in self}

    def _counts(self, form: _Form) -> list[Value]:
        return [x for x in form.scalars if x in self._roles.of_counts]

    def _form(self, value: Value) -> _Form | None:
        match value.op, value.inputs:
            case Parameter(), _:
                return _Form()
            case Scan() as loop, _:
                results = loop.step_results()[: len(loop.carries) + len(loop.stacks)]
                form = self.get(results[value.index], _Form()) if value.index < len(results) else _Form()
                return None if form is None or any(map(loop.encloses, form.scalars)) else form
            case Annotation() | Broadcast() | Reshape() | Slice() | Transpose() | CumSum(), inputs:
                return self[inputs[value.index]]
            case Reduce("sum") | Elementwise("cast" | "negative") | Gather(), [x, *_]:
                return self.get(x, _Form())
            case Elementwise("multiply") | MatMul(), [a, b]:
                return self._of_product(value, a, b)
            case Elementwise("divide"), [a, b] if is_single(b):
                return self._of_quotient(a, b)
            case Elementwise("divide"), [a, b] if b not in self:
                return self[a]
            case Elementwise("add" | "subtract") | Concat(), terms:
                return self._of_sum(value, terms)
            case Elementwise("where") | Cond(), [test, *terms] if is_single(test) or self.get(test, True):
                return self._of_sum(value, terms)
        return self._anew(value, value.inputs)

    def _anew(self, value: Value, inputs: Sequence[Value]) -> _Form | None:
        """For work that is not linear. In a step, a scalar that is no mean may be one sample's."""
        for x in filter(self.__contains__, inputs):
            if (form := self[x]) is None or self._totals(form):
                return None
            if is_single(x) and (form.scalars or not x.node.scopes):
                return None
        return _Form() if value.node.scopes or not is_single(value) else None

    def _as_factor(self, x: Value) -> _Form | None:
        is_count = x in self._roles.of_counts and is_single(x)
        return self.get(x, _Form(above=(x,) if is_count else (), has_core=False))

    def _of_product(self, value: Value, a: Value, b: Value) -> _Form | None:
        left, right = self._as_factor(a), self._as_factor(b)
        if left is None or right is None:
            return None
        # An array may be weighted by another, but a mean may not be.
        is_weighting = not (is_single(a) or is_single(b) or (left.scalars and right.scalars))
        if left.has_core and right.has_core and not is_weighting:
            return self._anew(value, (a, b))
        return _Form(left.above + right.above, left.below + right.below, left.has_core or right.has_core)

    def _of_quotient(self, x: Value, divisor: Value) -> _Form | None:
        if divisor.node.scopes and divisor not in self._roles.of_counts and not self._is_total(divisor):
            return self.get(x, _Form()) if self.get(divisor, True) else None  # one sample's own scale
        divisor = self._unguarded(divisor)
        if (form := self._as_factor(x)) is None or self.get(divisor, True) is None:
            return None
        if divisor in self and not connected([divisor]).isdisjoint(self._roles.weights):
            return None
        return form._replace(below=(*form.below, divisor))

    def _is_total(self, x: Value) -> bool:
        while isinstance((x := self._unguarded(x)).op, Transpose | Broadcast):
            x = x.inputs[0]
        return isinstance(x.op, Reduce)

    def _unguarded(self, x: Value) -> Value:
        """A divisor without what keeps it from 0, so that a rank with no samples counts for nothing."""
        while True:
            own = [each for each in x.inputs if each in self or each in self._roles.of_counts]
            match x.op:
                case Annotation() | Reshape():
                    x = x.inputs[0]
                case Elementwise("cast") if x.is_float:
                    x = x.inputs[0]
                case Elementwise("add" | "maximum" | "minimum") if len(own) == 1:
                    x = own[0]
                case _:
                    return x

    def _of_sum(self, value: Value, terms: Sequence[Value]) -> _Form | None:
        roles = self._roles
        data = [x for x in terms if x in self]
        if is_single(value):  # what a loop has added up so far has the form of what it adds
            data = [x for x in data if not isinstance(roles.first_alike[x].op, Parameter)] or data
        first, *others = [self[x] for x in data] or [_Form()]
        if first is None or not all(x is not None and self._are_alike(first, x) for x in others):
            return self._anew(value, data)
        # A penalty that grows with the batch, or is yet to be divided by it, would count once for each rank.
        penalties = [x for x in terms if x not in self and x in roles.of_weights]
        if penalties and (not self.is_mean(first) or not roles.of_counts.isdisjoint(penalties)):
            return self._anew(value, data)
        return first

    def _are_alike(self, a: _Form, b: _Form) -> bool:
        """Counts that share a size are taken to be in proportion."""
        left, right = (self._roles.counted_by(self._counts(x)) for x in (a, b))
        return self._totals(a) == self._totals(b) and (left == right or not left.isdisjoint(right))
