"""Finding what a loss is a mean of, so that a rank with more samples counts for more."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from scanengine.graph.node import Value
from scanengine.graph.walk import ancestors
from scanengine.ops.annotations import Annotation, stop_gradient
from scanengine.ops.elementwise import Elementwise, cast, multiply
from scanengine.ops.exchange import AllSum
from scanengine.ops.gather import Gather
from scanengine.ops.leaves import Input, constant
from scanengine.ops.movement import Broadcast, Reshape, Transpose, is_filled_with, reshape
from scanengine.ops.product import MatMul
from scanengine.ops.reduce import Reduce
from scanengine.ops.scan import Scan
from scanengine.ops.slices import Slice
from scanengine.tensor._variable import TensorVariable

_DOUBLE = np.dtype("float64")


class _Sum(NamedTuple):
    """What is known of a value that is a sum, since scaled."""

    divisors: tuple[Value, ...]
    reads_arguments: bool
    """A penalty on the weights does not."""


def weight_of(loss: TensorVariable) -> TensorVariable | None:
    """What `loss` divides its sum by, as a float64 scalar, or None if it is not written as a mean.

    That is the count of samples for ``mean``, and the total of a mask for ``(x * mask).sum() / mask.sum()``.
    Scaling the mean, or adding a penalty to it, changes it at most by a factor that all ranks share.
    Of several means that are added up, the first that reads an argument counts.

    >>> x = T.matrix("x")
    >>> float(se.distributed.weight_of(1 - x.sum(1).mean()).eval({x: np.ones((7, 3), "float32")}))
    7.0
    """
    if not isinstance(loss, TensorVariable) or loss.ndim:
        raise TypeError(f"the loss must be a scalar variable, not {loss!r}")
    sums: dict[Value, _Sum] = {}
    from_arguments: set[Value] = set()
    for node in ancestors([loss._value], bodies=True):
        is_argument = isinstance(node.op, Input) and node.op.storage is None
        # A step's parameters are taken to hold data.
        if is_argument or node.scopes or not from_arguments.isdisjoint(node.operands):
            from_arguments.update(node.outputs)
        for value in node.outputs:
            if found := _as_sum(value, sums):
                sums[value] = found._replace(reads_arguments=value in from_arguments)
    divisors = sums[loss._value].divisors if loss._value in sums else ()
    if not divisors or any(not each.node.scopes <= loss._value.node.scopes for each in divisors):
        return None
    weight = functools.reduce(multiply, (cast(reshape(each, ()), _DOUBLE) for each in divisors))
    return TensorVariable(stop_gradient(weight))


def _as_sum(value: Value, sums: Mapping[Value, _Sum]) -> _Sum | None:
    """Work on whole arrays that is not linear ends a sum, so a mean inside the model is not followed."""
    match value.op, value.inputs:
        case Reduce("sum"), [x]:
            return sums.get(x, _Sum((), False))
        case MatMul(), _:
            return _Sum((), False)
        case AllSum(), _:  # which is the same on every rank
            return _Sum((constant(1, _DOUBLE),), False)
        case Elementwise("divide"), [x, divisor] if x in sums and _is_single(divisor):
            return sums[x]._replace(divisors=(*sums[x].divisors, divisor))
        case Elementwise("divide"), [_, divisor] if _is_one(divisor):  # a sum of one term has no node
            return _Sum((divisor,), False)
        case Elementwise(), operands if _is_single(value):
            return _first_mean(sums[x] for x in operands if x in sums)
        case Elementwise("multiply" | "negative" | "cast"), operands:
            arrays = [x for x in operands if not _is_single(x)]
            return sums.get(arrays[0]) if len(arrays) == 1 else None
        case Annotation() | Broadcast() | Gather() | Reshape() | Slice() | Transpose(), [x, *_]:
            return sums.get(x)
        case Scan() as loop, _ if value.index < len(loop.carries) + len(loop.stacks):
            return sums.get(loop.step_results()[value.index])
    return None


def _is_single(value: Value) -> bool:
    return all(size == 1 for size in value.shape)


def _is_one(divisor: Value) -> bool:
    while isinstance(divisor.op, Annotation | Reshape) or divisor.op == Elementwise("cast", divisor.dtype):
        divisor = divisor.inputs[0]
    return _is_single(divisor) and is_filled_with(divisor, 1)


def _first_mean(terms: Iterable[_Sum]) -> _Sum | None:
    return max(terms, key=lambda term: (term.reads_arguments, bool(term.divisors)), default=None)
