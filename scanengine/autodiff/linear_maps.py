"""Whole derivatives, and their products with a direction."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from scanengine.autodiff.gradients import Request, grad, like, variables_in
from scanengine.graph.node import Scope, Value
from scanengine.graph.sizes import product
from scanengine.ops.annotations import mention
from scanengine.ops.elementwise import cast, elementwise
from scanengine.ops.leaves import iota, step_parameter
from scanengine.ops.movement import assume, reshape
from scanengine.ops.scan import Scan, Stack
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import as_tensor, converted
from scanengine.tensor._variable import TensorVariable


def jacobian(
    y: TensorVariable,
    wrt: Any,
    *,
    consider_constant: Sequence[TensorVariable] | None = None,
    disconnected_inputs: str = "raise",
) -> Any:
    """The derivative of each element of `y` by each of `wrt`: shape ``[*y.shape, *x.shape]`` for each x.

    It is a loop of one gradient for each element of `y`. The options are those of `grad`.

    >>> x = T.vector("x")
    >>> se.jacobian(x * x[0], x).eval({x: [2, 3]}).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """
    if not isinstance(y, TensorVariable):
        raise TypeError(f"jacobian differentiates one variable, not {y!r}")
    value, count = y._value, product(y._value.shape)
    request = Request([value], wrt, consider_constant, disconnected_inputs)
    step = step_parameter(Scope())
    one_hot = reshape(cast(elementwise("equal", iota(count), step), value.dtype), value.shape)
    rows = request.pulled_back([(value, one_hot)])
    loop = Scan(step, count, stacks=tuple(map(Stack, rows)), name="jacobian")
    stacked = loop.run().stacked
    whole = (reshape(each, value.shape + row.shape) for each, row in zip(stacked, rows, strict=False))
    return request.answer(list(whole), [value])


def hessian(
    cost: TensorVariable,
    wrt: Any,
    *,
    consider_constant: Sequence[TensorVariable] | None = None,
    disconnected_inputs: str = "raise",
) -> Any:
    """The second derivatives of the scalar `cost`: shape ``[*x.shape, *x.shape]`` for each x of `wrt`.

    As in Theano, a list gives only each variable's own block, and no mixed derivatives.
    """
    variables = variables_in(wrt, "wrt")
    slopes = grad(
        cost, variables, consider_constant=consider_constant, disconnected_inputs=disconnected_inputs
    )
    blocks = [
        jacobian(slope, x, consider_constant=consider_constant, disconnected_inputs="ignore")
        for slope, x in zip(slopes, variables, strict=True)
    ]
    return like(wrt, blocks)


def pushforward(y: Any, wrt: Any, tangents: Any, *, disconnected_inputs: str = "raise") -> Any:
    """How `y`, a variable or a list, changes as `wrt` moves along `tangents`: the Jacobian times them.

    >>> x = T.vector("x")
    >>> se.pushforward(x * x, x, T.ones_like(x)).eval({x: [2, 3]}).tolist()
    [4.0, 6.0]
    """
    results = [each._value for each in variables_in(y, "y")]
    request = Request(results, wrt, None, disconnected_inputs)
    tangents = [tangents[key] for key in wrt] if isinstance(wrt, Mapping) else tangents
    directions = [tangents] if isinstance(wrt, TensorVariable) else list(tangents)
    if len(directions) != len(request.targets):
        raise ValueError(
            f"pushforward got {len(directions)} tangent(s) for {len(request.targets)} variable(s)"
        )
    moves = [_tangent(x, as_tensor(given)) for x, given in zip(request.targets, directions, strict=True)]
    changes = request.pushed_forward(moves, results)
    return like(y, [TensorVariable(mention(change, [*results, *moves])) for change in changes])


def _tangent(x: Value, given: TensorVariable) -> Value:
    checks = Checks("pushforward", given._value, x)
    checks.same_shape(given._value.shape, x.shape, Code.SPECIFIED)
    return checks.attach(assume(converted(given, x.dtype), x.shape))
