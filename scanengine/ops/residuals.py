"""Which values a loop offers to its backward loop, which recomputes all others.

`Scan.run` adds them. They are ordinary stacked results from the start, and dead code if nothing reads
them. So the forward loop runs once whatever is differentiated, and higher derivatives need no special case.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from scanengine.graph.node import Node, Value, varies
from scanengine.graph.sizes import Substitution, product
from scanengine.ops.annotations import Annotation, inputs_read
from scanengine.ops.control import Cond, cond
from scanengine.ops.elementwise import Elementwise
from scanengine.ops.extents import largest
from scanengine.ops.gather import Gather
from scanengine.ops.movement import Broadcast, Reshape, full, repeated_axes, zeros_like
from scanengine.ops.predicates import ALWAYS, Flags
from scanengine.ops.product import MatMul
from scanengine.ops.reduce import Reduce
from scanengine.ops.regions import eager_reads, regions_of
from scanengine.ops.scan import Scan, Stack
from scanengine.ops.slices import SetSlice, Slice, set_slice, whole
from scanengine.ops.updates import Buffers, with_masked_writes

_LONG_SUM = 8
_GUESSED_SIZE = 1024


def with_residuals(loop: Scan) -> Scan:
    """`loop`, also stacking its states and whatever is much cheaper to store than to compute."""
    loop = with_masked_writes(loop)
    saved = [carry.current for carry in loop.carries]
    if loop.checkpoint is None:
        regions = regions_of(loop.step_results(), loop.scope, eager_reads)
        readers, flags = _readers(loop), Flags()
        costly = (_end_of_sum(node.outputs[0], readers) for node in loop.nodes if _is_worth_saving(node))
        stored = {x: x for x in costly if regions[x.node] == ALWAYS and not varies(x.shape, loop.scope)}
        stored |= {x: row for x, array in _read_from_buffers(loop) if (row := _as_row(x, array, loop))}
        stored |= {x: x for x in _results_of_members_loops(loop)}
        for x, row in stored.items():
            needed = regions[x.node]
            saved.append(row if needed == ALWAYS else cond(flags.of_any(needed.paths), row, zeros_like(row)))
    residuals = (Stack(value, is_residual=True) for value in saved)
    return replace(loop, stacks=(*loop.stacks, *residuals), owes_residuals=False)


def residual_in(stack: Stack) -> Value:
    """The value that a residual stands for. It is stored with zeros where it is not needed, or is short."""
    row = stack.value.inputs[1] if isinstance(stack.value.op, Cond) else stack.value
    return row.inputs[1] if isinstance(row.op, SetSlice) else row


def _results_of_members_loops(loop: Scan) -> Iterator[Value]:
    """Once the members are batched, to store these is free, and saves running their loops again."""
    for node in loop.nodes if loop.is_batch else ():
        if isinstance(node.op, Scan) and not any(varies(x.shape, loop.scope) for x in node.outputs):
            yield from node.outputs


def _read_from_buffers(loop: Scan) -> Iterator[tuple[Value, Value]]:
    """What the steps read of each buffer that is filled in place. To keep that beats keeping its history."""
    buffers = Buffers(loop)
    for node in loop.nodes:
        if isinstance(node.op, Gather | Slice):
            # An array of an enclosing loop's step may prove to be such a buffer.
            array = node.inputs[0]
            if buffers.holds(array) or (array.node.scopes and not loop.owns(array)):
                yield node.outputs[0], array
        elif isinstance(inner := node.op, Scan) and loop.may_stack:
            sources = [*(carry.current for carry in inner.carries), *(stack.value for stack in inner.stacks)]
            holds = Buffers(inner).holds
            results = [x for x, source in zip(node.outputs, sources, strict=False) if not holds(source)]
            yield from itertools.product(results, filter(buffers.holds, node.inputs))


def _as_row(x: Value, array: Value, loop: Scan) -> Value | None:
    """`x` in a shape that is the same at every step, unless that is little smaller than `array`."""
    if not varies(x.shape, loop.scope):
        return x
    bounds = [largest(size, loop) if varies([size], loop.scope) else size for size in x.shape]
    shape = tuple(bound for bound in bounds if bound is not None)
    guess = Substitution({}, lambda atom: _GUESSED_SIZE)
    if len(shape) < x.ndim or 2 * guess.number(product(shape)) > guess.number(product(array.shape)):
        return None
    return set_slice(full(shape, 0, x.dtype), whole(x.shape), x)


def _is_worth_saving(node: Node) -> bool:
    match node.op:
        case MatMul():
            return node.inputs[0].shape[-1] != 1
        case Reduce("sum", axes):
            terms = product(node.inputs[0].shape[axis] for axis in axes)
            return not isinstance(terms, int) or terms >= _LONG_SUM
    return False


def _readers(loop: Scan) -> dict[Value, list[Node | None]]:
    """The nodes that read each value's contents. None stands for the loop itself."""
    readers: dict[Value, list[Node | None]] = {value: [None] for value in loop.step_results()}
    for node in loop.nodes:
        for value in inputs_read(node) if isinstance(node.op, Annotation) else node.operands:
            readers.setdefault(value, []).append(node)
    return readers


def _end_of_sum(value: Value, readers: dict[Value, list[Node | None]]) -> Value:
    """Follow `value` while it is only added to others: one array then stands for ``x @ w + h @ u + b``."""
    while len(found := readers.get(value, [])) == 1 and (node := found[0]) is not None:
        result = node.outputs[0]
        match node.op:
            case Annotation() | Reshape() if len(node.outputs) == 1:
                pass
            case Broadcast() if 1 not in repeated_axes(result):
                pass
            case Elementwise("add") if value.shape.count(1) == result.shape.count(1):
                pass
            case _:
                break
        value = result
    return value
