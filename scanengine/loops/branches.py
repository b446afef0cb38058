"""`ifelse`: see Note [Regions] in ``ops/regions.py``."""

from __future__ import annotations

from typing import Any

from scanengine.graph.dtypes import BOOL
from scanengine.ops.control import cond
from scanengine.ops.elementwise import cast
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import TensorLike, common_dtype, converted, operand, to_value
from scanengine.tensor._variable import TensorVariable


def ifelse(condition: TensorLike, a: Any, b: Any) -> Any:
    """`a` if the scalar `condition` is true, else `b`. They may also be lists of one length.

    What only the other branch needs is not run, and its indices are not checked.

    >>> x, i = T.vector("x"), T.scalar("i", "int64")
    >>> float(se.ifelse(i < x.shape[0], x[i], -1.0).eval({x: [5, 6], i: 7}))
    -1.0
    """
    test = to_value(condition)
    if test.ndim:
        raise TypeError("the condition of ifelse must be a scalar; to choose by element, use T.where")
    test = cast(test, BOOL)

    def choose(first: TensorLike, second: TensorLike) -> TensorVariable:
        x, y = operand(first), operand(second)
        if x.ndim != y.ndim:
            Checks("ifelse", x._value, y._value).refuse(Code.RANK)
        dtype = common_dtype([x, y])
        return TensorVariable(cond(test, converted(x, dtype), converted(y, dtype)), weak=x._weak and y._weak)

    if not isinstance(a, list | tuple) and not isinstance(b, list | tuple):
        return choose(a, b)
    if not (isinstance(a, list | tuple) and isinstance(b, list | tuple) and len(a) == len(b)):
        raise ValueError("the branches of ifelse must be two values, or two lists of one length")
    return [choose(*pair) for pair in zip(a, b, strict=True)]
