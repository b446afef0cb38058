"""Rules for scalar ops, alone or under an Elemwise."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pytensor.graph import Apply, Constant, graph_inputs

import scanengine as se
import scanengine.tensor as T
from scanengine.pymc._translate import Rule, Site, Value, is_known, shape_of

Function = Callable[..., Any]


def predicate(function: Function) -> Rule:
    """`function` takes the operands in their own dtypes."""
    return Rule(lambda site, *operands: _checked(site, function(*operands), operands))


def linear(function: Function) -> Rule:
    """`function` takes them in the dtype of the result, and its slopes are always finite."""
    return Rule(lambda site, *operands: _checked(site, function(*_promoted(site, operands)), operands))


def smooth(function: Function) -> Rule:
    """Like `linear`, for a function whose slopes may be infinite or NaN."""

    def translate(site: Site, *operands: Value) -> Value:
        promoted = _promoted(site, operands)
        result = _checked(site, function(*promoted), operands)
        is_at_risk = site.is_selected and site.dtype.startswith("float") and not all(map(is_known, operands))
        return _keeping_zeros(function, promoted, result) if is_at_risk else result

    return Rule(translate)


def variadic(function: Function) -> Function:
    return lambda *operands: functools.reduce(function, operands)


def _promoted(site: Site, operands: Sequence[Value]) -> list[Value]:
    return [x.astype(site.dtype) for x in operands]


def _checked(site: Site, result: Value, operands: Sequence[Value]) -> Value:
    """`result`. As in PyTensor, an axis is broadcast only if its type says that its length is 1."""
    for x, declared in zip(operands, site.node.inputs, strict=True):
        axes = zip(
            getattr(declared.type, "shape", ()),
            shape_of(x),
            shape_of(result)[result.ndim - x.ndim :],
            strict=True,
        )
        wanted = [
            size if static is None and isinstance(own, int) and own == 1 else None
            for static, own, size in axes
        ]
        if any(isinstance(size, int) and size != 1 for size in wanted):
            hint = "PyTensor broadcasts an axis only if it is declared to have length 1"
            # Both sizes are known and differ, so this raises.
            T.specify_shape(x, wanted, name=f"an operand of {site.op}", hint=hint)
    return result


def _keeping_zeros(function: Function, operands: Sequence[Value], result: Value) -> Value:
    """`function` of `operands`, through which a cotangent of 0 stays 0 even where a slope is not finite.

    PyTensor moves a gradient's products into its Switches, so the side that is dropped adds no NaN.
    Densities rely on that, for missing data and at the edges of a support.
    """
    varying = [at for at, x in enumerate(operands) if not is_known(x)]

    def call(*given: Value) -> Value:
        replaced = dict(zip(varying, given, strict=True))
        return function(*(replaced.get(at, x) for at, x in enumerate(operands)))

    def backward(given: Sequence[Value], cotangent: Value) -> tuple[Value, ...]:
        slopes = se.grad(
            None, list(given), known_grads={call(*given): cotangent}, disconnected_inputs="ignore"
        )
        return tuple(T.where(cotangent == 0, 0, slope) for slope in slopes)

    guarded = se.custom_vjp(call)
    guarded.defvjp(lambda *given: (guarded(*given), given), backward)
    return guarded(*(T.broadcast_to(operands[at], result.shape) for at in varying))


def switch(site: Site, condition: Value, *sides: Value) -> Value:
    return _checked(site, T.where(condition.astype("bool"), *_promoted(site, sides)), [condition, *sides])


def fill(like: Value, value: Value) -> Value:
    """`value`, broadcast against `like`."""
    return T.where(T.ones_like(like, "bool"), value, value)


def maximum(x: Value, y: Value) -> Value:
    """At a tie, PyTensor gives all of the gradient to `x`."""
    return T.where(T.greater_equal(x, y) | T.isnan(x), x, y)


def minimum(x: Value, y: Value) -> Value:
    return T.where(T.less_equal(x, y) | T.isnan(x), x, y)


def clip(x: Value, low: Value, high: Value) -> Value:
    return T.where(T.less(x, low), low, T.where(T.greater(x, high), high, x))


def round_away_from_zero(x: Value) -> Value:
    return T.trunc(x + T.sign(x) * np.nextafter(0.5, 0, dtype=x.dtype))


def gamma(x: Value) -> Value:
    """It is negative between -1 and 0, between -3 and -2, and so on."""
    is_negative = T.less(x, 0) & T.equal(T.floor(x) % 2, 1)
    return T.where(is_negative, -1, 1) * T.exp(T.gammaln(x))


def polygamma(site: Site, order: Value, x: Value) -> Value:
    return smooth(lambda _, y: T.polygamma(int(order.item()), y)).translate(site, order, x)


def varying_order(node: Apply) -> str | None:
    order = node.inputs[0]
    is_fixed = all(getattr(order.type, "broadcastable", ())) and all(
        isinstance(x, Constant) for x in graph_inputs([order])
    )
    return None if is_fixed else "of an order that varies"
