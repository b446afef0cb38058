"""``check_finite``: a check after each operation that it made no NaN and no infinity.

Each number has a level: 0 if it is finite, 1 if infinite, 2 if NaN. A primitive *makes* one where
its result has a higher level than all that went into it, so what is passed in or written as a
constant raises no alarm. Nor does what an operation makes and discards itself, as `logaddexp` does:
the check stands at the operation's result, and fires only if that is as bad as what was made.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from scanengine.graph.dtypes import STORAGE_ONLY
from scanengine.graph.node import Node, Value, apply
from scanengine.graph.origin import Origin, inherit
from scanengine.graph.sizes import Shape, less
from scanengine.graph.walk import ancestors, block
from scanengine.ops.annotations import Annotation, Require, inputs_read
from scanengine.ops.control import Cond
from scanengine.ops.elementwise import Elementwise, cast, elementwise, where
from scanengine.ops.gather import Gather, Scatter
from scanengine.ops.leaves import constant
from scanengine.ops.movement import Broadcast, Reshape, Transpose, reshape, uniform_value
from scanengine.ops.product import MatMul
from scanengine.ops.reduce import Reduce, reduce
from scanengine.ops.regions import lazy_reads
from scanengine.ops.scan import Scan
from scanengine.ops.slices import Concat, SetSlice, Slice
from scanengine.shapecheck.faults import Code, Obligation
from scanengine.shapecheck.nesting import Nestings
from scanengine.shapecheck.sites import CheckSite, LoopPosition, clock_of, returned_by

Made = list[Value]
"""Arrays of levels, which are not 0 where a primitive has made a NaN or an infinity."""

_LEVEL = np.dtype("int32")
_BOUNDED = {"where", "negative", "absolute", "sign", "maximum", "minimum", "floor", "ceil", "tanh", "sigmoid"}
"""Common scalar functions that need no check, since their result is never worse than their operands."""


def finite_sites(roots: Sequence[Value]) -> list[CheckSite]:
    """The checks for all of a program, forward and backward."""
    scans = (node for node in ancestors(roots, bodies=True) if isinstance(node.op, Scan))
    forward = {node.origin.differentiated(): node for node in scans if not node.origin.backward}

    levels_of, places = functools.cache(_levels), Nestings(roots, lazy_reads)

    def sites(loops: tuple[Scan, ...]) -> Iterator[CheckSite]:
        nodes = loops[-1].nodes if loops else block(roots, None)
        # What a backward loop computes again of its forward loop has been checked there.
        is_backward = bool(loops) and loops[-1].step.node.origin in forward
        fresh = [node for node in nodes if node.origin.backward or not is_backward]
        for result, made in _operations(returned_by(loops[-1]) if loops else roots, fresh, levels_of):
            check = _check(result, levels_of(result), made)
            for within, predicates in places.reached(result.node):
                yield CheckSite(check, within, predicates, result.node.serial, _clocks(within, forward))
        for node in fresh:
            if isinstance(node.op, Scan) and not _is_internal(node):
                yield from sites((*loops, node.op))

    return list(sites(()))


def _is_internal(node: Node) -> bool:
    """Whether `node` is a loop inside one operation, as `cholesky` is in an older pickle."""
    origin = node.origin
    return (
        isinstance(node.op, Scan)
        and origin.entry != "loops"
        and all(inner.origin.calls == origin.calls for inner in node.op.nodes)
    )


def _clocks(loops: Sequence[Scan], forward: dict[Origin, Node]) -> tuple[LoopPosition, ...]:
    """A backward loop is said to be at the step of the forward loop whose gradient it is working on."""
    clocks: list[LoopPosition] = []
    for outer, loop in zip((None, *loops), loops, strict=False):
        origin, position = loop.step.node.origin, loop.step.as_size()
        node = forward.get(origin)
        if node is None or not isinstance(source := node.op, Scan):
            clocks.append(clock_of(loop))
            continue
        steps = loop.length if node.scopes else source.steps_run(node)
        if source.truncate is not None:
            position = position + steps - loop.length
        elif source.checkpoint is not None and outer is not None and outer.step.node.origin == origin:
            position = clocks.pop().step * source.checkpoint + position
        clocks.append(LoopPosition(clock_of(loop).title, position, steps, ()))
    return tuple(clocks)


def _operations(
    results: Sequence[Value], nodes: Sequence[Node], levels_of: Callable[[Value], Value]
) -> Iterator[tuple[Value, Made]]:
    """Each float that one operation as written hands to another, and what was made on the way to it.

    All that one layer does counts as one operation.
    """
    operation_of = functools.cache(lambda origin: (origin.user_calls, origin.layer))
    handed_on = set(results)
    for node in nodes:
        # A loop or a branch ends an operation too: what lies before a branch may never be computed.
        is_control = isinstance(node.op, Scan | Cond) and not _is_internal(node)
        own = operation_of(node.origin)
        handed_on.update(x for x in node.inputs if is_control or operation_of(x.node.origin) != own)
    pending: dict[Value, Made] = {}
    for node in nodes:
        if isinstance(node.op, Scan) and not _is_internal(node):
            continue
        read = inputs_read(node)
        for result in (x for x in node.outputs if x.is_float):
            with inherit(node.origin):
                earlier = [levels for x in read for levels in pending.get(x, ())]
                made = _merged([*earlier, _made_in(result, levels_of)] if _can_spoil(node) else earlier)
            if made and result in handed_on:
                yield result, made
            elif made:
                pending[result] = made


def _merged(made: Made) -> Made:
    """One array for each shape, so that a chain of elementwise work needs one reduction in all."""
    by_shape: dict[Shape, Value] = {}
    for levels in dict.fromkeys(made):
        other = by_shape.get(levels.shape)
        by_shape[levels.shape] = levels if other is None else _larger(other, levels)
    return list(by_shape.values())


def _can_spoil(node: Node) -> bool:
    match node.op:
        case Elementwise("cast", dtype):
            return not np.can_cast(node.inputs[0].dtype, dtype) and (
                node.inputs[0].is_float or dtype in STORAGE_ONLY
            )
        case Elementwise(function):
            return function not in _BOUNDED
        case Reduce(kind):
            return kind in ("sum", "prod")
        case Scatter(adds=adds) | SetSlice(adds=adds):
            return adds
        case Annotation() | Broadcast() | Concat() | Cond() | Gather() | Reshape() | Slice() | Transpose():
            return False
    return bool(node.inputs)


def _check(result: Value, levels: Value, made: Made) -> Node:
    with inherit(result.node.origin):
        worst_made = functools.reduce(_larger, map(_worst, made)).as_size()
        level = _worst(levels).as_size()
        broken = less(0, worst_made) * less(worst_made, level + 1)
        obligation = Obligation(Code.NOT_FINITE, "check_finite", (None,))
        return apply(Require(obligation), [result, result], [broken, worst_made]).node


def _made_in(result: Value, levels_of: Callable[[Value], Value]) -> Value:
    """The level of each element that is worse than all that went into it, and 0 for the others."""
    inputs = [x for x in result.inputs if x.is_float]
    match result.op:
        case Elementwise():
            levels = [levels_of(x) for x in inputs if not _is_finite_number(x)]
        case Reduce(_, axes):
            levels = [reduce("max", levels_of(inputs[0]), axes)]
        case MatMul():
            levels = [reduce("max", levels_of(x), [x.ndim - 1 - at]) for at, x in enumerate(inputs)]
        case _:
            levels = [_worst(levels_of(x)) for x in inputs]
    after = levels_of(result)
    return where(elementwise("less", functools.reduce(_larger, levels), after), after, 0) if levels else after


def _is_finite_number(x: Value) -> bool:
    number = uniform_value(x)
    return number is not None and bool(np.isfinite(number))


def _levels(x: Value) -> Value:
    is_infinite = elementwise("equal", elementwise("absolute", x), math.inf)
    return where(elementwise("not_equal", x, x), 2, cast(is_infinite, _LEVEL))


def _worst(levels: Value) -> Value:
    return _larger(reshape(reduce("max", levels, range(levels.ndim)), ()), constant(0, _LEVEL))


def _larger(a: Value, b: Value) -> Value:
    return elementwise("maximum", a, b)
