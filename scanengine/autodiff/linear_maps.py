"""Whole derivatives, and their products with a direction."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from scanengine.autodiff.gradients import DerivativeRequest, gradients_of, like, variables_in, zero_derivative
from scanengine.graph.dtypes import BOOL
from scanengine.graph.node import Node, Scope, Value
from scanengine.graph.sizes import Size, less, product, total
from scanengine.ops.allreduce import Allreduce
from scanengine.ops.annotations import mention
from scanengine.ops.control import cond
from scanengine.ops.custom import CustomDerivative
from scanengine.ops.elementwise import cast, elementwise
from scanengine.ops.leaves import constant, from_size, iota, step_parameter
from scanengine.ops.movement import assume, move_axes, reshape
from scanengine.ops.reduce import reduce
from scanengine.ops.scan import Scan, Stack
from scanengine.ops.slices import take_rows
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor import _pytrees as pytrees
from scanengine.tensor._convert import as_tensor, converted
from scanengine.tensor._variable import TensorVariable


def jacobian(
    y: TensorVariable,
    wrt: Any,
    *,
    mode: str = "auto",
    consider_constant: Sequence[TensorVariable] | None = None,
    disconnected_inputs: str = "raise",
) -> Any:
    """The derivative of each element of `y` by each of `wrt`: shape ``[*y.shape, *x.shape]`` for each x.

    `mode` is ``"reverse"``, a gradient for each element of `y`; ``"forward"``, a batch of tangents, one for
    each element of `wrt`; or ``"auto"``, which gives reverse mode's values by whichever is cheaper.
    The other options are those of `grad`.

    >>> x = T.vector("x")
    >>> se.jacobian(x * x[0], x).eval({x: [2, 3]}).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """
    if not isinstance(y, TensorVariable):
        raise TypeError(f"jacobian differentiates one variable, not {y!r}")
    if mode not in ("auto", "forward", "reverse"):
        raise ValueError(f"jacobian has no mode {mode!r}; use 'auto', 'forward' or 'reverse'")
    value = y._value
    request = DerivativeRequest([value], wrt, consider_constant, disconnected_inputs)
    find = {"auto": _by_the_cheaper, "forward": _by_columns, "reverse": _by_rows}[mode]
    return request.answer(find(request, value), [value])


def _one_hot(like: Value, position: Size) -> Value:
    is_chosen = elementwise("equal", iota(product(like.shape)), from_size(position))
    return reshape(cast(is_chosen, like.dtype), like.shape)


def _by_rows(request: DerivativeRequest, y: Value) -> list[Value]:
    step = step_parameter(Scope())
    rows = request.pulled_back([(y, _one_hot(y, step.as_size()))])
    stacked = Scan(step, product(y.shape), stacks=tuple(map(Stack, rows)), name="jacobian").run().stacked
    return [reshape(each, y.shape + row.shape) for each, row in zip(stacked, rows, strict=True)]


def _by_columns(request: DerivativeRequest, y: Value) -> list[Value]:
    step = step_parameter(Scope())
    counts = [product(x.shape) for x in request.targets]
    starts = list(itertools.accumulate([0, *counts]))
    tangents = [
        _one_hot(x, step.as_size() - start) for x, start in zip(request.targets, starts, strict=False)
    ]
    [column] = request.pushed_forward(tangents, [y])
    [columns] = Scan(step, starts[-1], stacks=(Stack(column),), name="jacobian", is_batch=True).run().stacked
    parts = (move_axes(take_rows(columns, *span), [0], y.ndim) for span in zip(starts, counts, strict=False))
    pairs = zip(parts, request.targets, strict=True)
    return [cast(reshape(part, y.shape + x.shape), zero_derivative(x).dtype) for part, x in pairs]


def _by_the_cheaper(request: DerivativeRequest, y: Value) -> list[Value]:
    """Sizes may be known only at run time, and then both modes are compiled."""
    is_cheaper = less(total(product(x.shape) for x in request.targets), product(y.shape))
    rows = _by_rows(request, y)
    if is_cheaper == 0 or not rows or any(map(_is_for_reverse_mode, request.nodes_between([y]))):
        return rows
    columns = _by_columns(request, y)
    # A tangent of zero that meets an infinite slope is NaN, where reverse mode may never meet that slope.
    flags = (reshape(reduce("min", elementwise("equal", x, x), range(x.ndim)), ()) for x in columns)
    has_no_nan = functools.reduce(functools.partial(elementwise, "and"), flags)
    is_forward = cond(cast(from_size(is_cheaper), BOOL), has_no_nan, constant(False))
    return [cond(is_forward, a, b) for a, b in zip(columns, rows, strict=True)]


def _is_for_reverse_mode(node: Node) -> bool:
    is_truncated = isinstance(node.op, Scan) and node.op.truncate is not None
    return is_truncated or isinstance(node.op, CustomDerivative | Allreduce)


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
    slopes = gradients_of(cost, variables, consider_constant, disconnected_inputs)
    blocks = [
        jacobian(slope, x, consider_constant=consider_constant, disconnected_inputs="ignore")
        for slope, x in zip(slopes, variables, strict=True)
    ]
    return like(wrt, blocks)


def pushforward(y: Any, wrt: Any, tangents: Any, *, disconnected_inputs: str = "raise") -> Any:
    """How `y`, a variable or a pytree, changes as `wrt` moves along `tangents`: the Jacobian times them.

    >>> x = T.vector("x")
    >>> se.pushforward(x * x, x, T.ones_like(x)).eval({x: [2, 3]}).tolist()
    [4.0, 6.0]
    """
    results = [each._value for each in variables_in(y, "y")]
    request = DerivativeRequest(results, wrt, None, disconnected_inputs)
    directions = _directions(wrt, tangents)
    moves = [_tangent(x, as_tensor(given)) for x, given in zip(request.targets, directions, strict=True)]
    changes = request.pushed_forward(moves, results)
    return like(y, [TensorVariable(mention(change, [*results, *moves])) for change in changes])


def _directions(wrt: Any, tangents: Any) -> list[Any]:
    """What `tangents` has where the pytree `wrt` has each variable. A list there is an array."""
    if wrt is None or isinstance(wrt, TensorVariable):
        return [tangents] * (wrt is not None)
    if isinstance(wrt, Mapping):
        pairs = [(wrt[key], tangents[key]) for key in wrt]
    elif isinstance(wrt, list | tuple):
        if len(tangents := list(tangents)) != len(wrt):
            raise ValueError(f"pushforward got {len(tangents)} tangent(s) for {len(wrt)} variable(s)")
        pairs = list(zip(wrt, tangents, strict=True))
    elif (found := pytrees.leaves_like(pytrees.flatten(wrt)[1], tangents)) is not None:
        return found
    else:
        raise ValueError(
            f"pushforward got the tangents {pytrees.outline(tangents)} for {pytrees.outline(wrt)}"
        )
    return [x for pair in pairs for x in _directions(*pair)]


def _tangent(x: Value, given: TensorVariable) -> Value:
    checks = Checks("pushforward", given._value, x)
    checks.same_shape(given._value.shape, x.shape, Code.SPECIFIED)
    return checks.attach(assume(converted(given, x.dtype), x.shape))
