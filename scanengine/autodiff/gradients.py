"""Gradients of variables, and the functions that steer them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from scanengine.autodiff.forward import push_forward
from scanengine.autodiff.held import held_values
from scanengine.autodiff.reverse import active_values, connected, pull_back
from scanengine.graph.node import Node, Value
from scanengine.graph.walk import block
from scanengine.ops.annotations import mention, stop_gradient
from scanengine.ops.custom import clip_gradient
from scanengine.ops.elementwise import add, cast
from scanengine.ops.movement import assume, full
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor import _pytrees as pytrees
from scanengine.tensor._convert import TensorLike, as_tensor, converted, occurrences, to_dtype, to_value
from scanengine.tensor._variable import TensorVariable


def _as_nest(given: Any) -> Any:
    return dict(given) if isinstance(given, Mapping) else given


def variables_in(given: Any, what: str) -> list[TensorVariable]:
    """The leaves of a pytree of variables."""
    items: list[Any] = [None] if given is None else pytrees.flatten(_as_nest(given))[0]
    for item in items:
        if not isinstance(item, TensorVariable):
            raise TypeError(f"{what} must be a variable or a list of them, but holds {type(item).__name__}")
    return items


def like(given: Any, results: list[TensorVariable]) -> Any:
    """`results` in the pytree of `given`."""
    return pytrees.unflatten(pytrees.flatten(_as_nest(given))[1], results)


def zero_derivative(x: Value) -> Value:
    return full(x.shape, 0, x.dtype if x.is_float else to_dtype(None))


class DerivativeRequest:
    """The variables that a derivative of `results` is asked for, checked to bear on them."""

    def __init__(
        self,
        results: list[Value],
        wrt: Any,
        consider_constant: Any,
        disconnected_inputs: str,
        stacklevel: int = 3,
    ) -> None:
        if disconnected_inputs not in ("raise", "warn", "ignore"):
            raise ValueError(
                f"disconnected_inputs cannot be {disconnected_inputs!r}; use 'raise', 'warn' or 'ignore'"
            )
        variables = variables_in(wrt, "wrt")
        self._wrt = wrt
        self.targets = [variable._value for variable in variables]
        self._occurrences = [occurrences(variable) for variable in variables]
        held = variables_in([] if consider_constant is None else consider_constant, "consider_constant")
        self._constants = {variable._value for variable in held} | held_values()
        reached = connected(results, self._constants)
        for variable, values in zip(variables, self._occurrences, strict=True):
            if reached.isdisjoint(values) and disconnected_inputs != "ignore":
                message = f"the cost does not depend on {variable!r}"
                if disconnected_inputs == "raise":
                    raise ValueError(f"{message}; pass disconnected_inputs='ignore' to get zeros for it")
                warnings.warn(f"{message}, so its gradient is zero", stacklevel=stacklevel)

    def cotangents(self, seeds: Sequence[tuple[Value, Value]]) -> list[Value | None]:
        """One for each target; None where it is zero."""
        wanted = [value for values in self._occurrences if values[0].is_float for value in values]
        found = dict(zip(wanted, pull_back(seeds, wanted, constants=self._constants), strict=True))
        totals = []
        for x, values in zip(self.targets, self._occurrences, strict=True):
            terms = [cast(term, x.dtype) for value in values if (term := found.get(value))]
            totals.append(reduce(add, terms) if terms else None)
        return totals

    def nodes_between(self, results: Sequence[Value]) -> set[Node]:
        """Those that a derivative of `results` goes through, inside loops too."""
        targets = [x for values in self._occurrences for x in values]
        active = active_values(block(results, None), results, targets, self._constants)
        return {x.node for x in active.difference(targets)}

    def pushed_forward(self, tangents: Sequence[Value], results: Sequence[Value]) -> list[Value]:
        """The tangent of each result, given one for each target."""
        pairs = zip(self._occurrences, tangents, strict=True)
        seeds = {x: cast(tangent, x.dtype) for values, tangent in pairs if values[0].is_float for x in values}
        found = push_forward({x: seeds[x] for x in seeds if x.is_float}, results, self._constants)
        return [tangent or zero_derivative(x) for x, tangent in zip(results, found, strict=True)]

    def pulled_back(self, seeds: Sequence[tuple[Value, Value]]) -> list[Value]:
        found = self.cotangents(seeds)
        return [cotangent or zero_derivative(x) for x, cotangent in zip(self.targets, found, strict=True)]

    def answer(self, derivatives: list[Value], written: list[Value]) -> Any:
        """Variables for `derivatives`, which carry the checks of what was `written`."""
        pairs = zip(derivatives, self.targets, strict=True)
        return like(self._wrt, [TensorVariable(mention(found, [*written, x])) for found, x in pairs])


def _seeds(
    cost: TensorVariable | None, known: Mapping[TensorVariable, TensorLike]
) -> list[tuple[Value, Value]]:
    seeds = []
    if cost is not None:
        if not isinstance(cost, TensorVariable):
            raise TypeError(
                f"the cost must be a scalar variable, not {type(cost).__name__}; "
                "compute it from variables, such as `T.matrix()` or the arguments of a `jit` function"
            )
        if cost.ndim:
            raise TypeError(f"the cost must be a scalar variable, not {cost!r}; sum it, or use se.jacobian")
        seeds.append((cost._value, full((), 1, cost._value.dtype)))
    for variable, given in known.items():
        value, cotangent = to_value(variable), as_tensor(given)
        checks = Checks("known_grads", value, cotangent._value)
        checks.same_shape(cotangent._value.shape, value.shape, Code.SPECIFIED)
        seeds.append((value, checks.attach(assume(converted(cotangent, value.dtype), value.shape))))
    if not seeds:
        raise ValueError("grad needs a cost or known_grads")
    return seeds


def gradients_of(
    cost: TensorVariable | None,
    wrt: Any,
    consider_constant: Sequence[TensorVariable] | None = None,
    disconnected_inputs: str = "raise",
    known_grads: Mapping[TensorVariable, TensorLike] | None = None,
) -> Any:
    """`grad` of a variable."""
    seeds = _seeds(cost, known_grads or {})
    request = DerivativeRequest([value for value, _ in seeds], wrt, consider_constant, disconnected_inputs, 4)
    return request.answer(request.pulled_back(seeds), [value for pair in seeds for value in pair])


def disconnected_grad(x: TensorLike) -> TensorVariable:
    """`x`, as a constant to `grad`."""
    x = as_tensor(x)
    return TensorVariable(stop_gradient(x._value), weak=x._weak)


def grad_clip(x: TensorLike, low: float, high: float) -> TensorVariable:
    """`x`, whose gradient is clipped to ``[low, high]`` on its way back."""
    if isinstance(low, TensorVariable) or isinstance(high, TensorVariable):
        raise TypeError("the bounds of grad_clip must be numbers, not variables")
    if not low <= high:
        raise ValueError(f"grad_clip needs low <= high, but got {low} and {high}")
    return TensorVariable(clip_gradient(to_value(x), float(low), float(high)))
