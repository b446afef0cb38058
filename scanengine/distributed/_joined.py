"""The loss of the batch that all the ranks' parts make together."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from scanengine.autodiff.gradients import zero_derivative
from scanengine.autodiff.reverse import connected, pull_back
from scanengine.distributed._roles import loss_value, values_of
from scanengine.distributed._sums import average
from scanengine.ops.custom import refuse_gradient, with_gradients
from scanengine.ops.movement import full
from scanengine.tensor._shared import storage_of
from scanengine.tensor._variable import TensorVariable

_ONLY_ONCE = (
    "the gradient of a loss that is joined over ranks cannot be differentiated again; "
    "put the gradient of this rank's loss into that loss, and join it afterwards"
)


def joined(loss: TensorVariable, params: Iterable[TensorVariable], weight: Any = 1) -> TensorVariable:
    """``average(loss, weight)``, whose gradient for any shared variable is averaged in the same way.

    So an update rule that calls `grad` on it keeps the ranks alike. The gradients of `params` travel
    with the loss in one message, and others only if they are used. There is no second derivative.

    >>> w = se.shared(3.0)
    >>> float(se.grad(se.distributed.joined(w * w, [w]), w).eval())  # alone
    6.0
    """
    value = loss_value(loss)
    reached = connected([value])
    packed = [x for x in dict.fromkeys(values_of(params)) if x.is_float and x in reached]
    others = [x for x in reached.difference(packed) if x.is_float and storage_of(x)]
    targets = packed + sorted(others, key=lambda x: x.node.serial)
    found = pull_back([(value, full((), 1, value.dtype))], targets)
    gradients = [TensorVariable(each or zero_derivative(x)) for each, x in zip(found, targets, strict=True)]
    mean, *slopes = average([loss, *gradients[: len(packed)]], weight)
    slopes += [average(each, weight) for each in gradients[len(packed) :]]
    marked = [refuse_gradient(each._value, [each._value], _ONLY_ONCE) for each in slopes]
    return TensorVariable(with_gradients(mean._value, targets, marked))
