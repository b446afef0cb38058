"""Which values a loop offers to its backward loop, which recomputes all others.

They are ordinary stacked results from the start, and pruned if nothing reads them. So the
forward loop runs once whatever is differentiated, and higher derivatives need no special case.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from scanengine.graph.node import Node, Value, varies
from scanengine.graph.sizes import product
from scanengine.ops.annotations import Annotation
from scanengine.ops.control import Cond, cond
from scanengine.ops.elementwise import Elementwise
from scanengine.ops.gather import Gather
from scanengine.ops.movement import Broadcast, Reshape, repeated_axes, zeros_like
from scanengine.ops.predicates import ALWAYS, Flags
from scanengine.ops.product import MatMul
from scanengine.ops.reduce import Reduce
from scanengine.ops.regions import eager_reads, regions_of
from scanengine.ops.scan import Scan, Stack
from scanengine.ops.slices import Slice
from scanengine.ops.updates import Buffers, with_masked_writes

_LONG_SUM = 8


def with_residuals(loop: Scan) -> Scan:
    """`loop`, also stacking its states and whatever is much cheaper to store than to compute."""
    loop = with_masked_writes(loop)
    saved = [carry.current for carry in loop.carries]
    if loop.checkpoint is None:
        regions, readers, flags = (
            regions_of(loop.step_results(), loop.scope, eager_reads),
            _readers(loop),
            Flags(),
        )
        costly = (_end_of_sum(node.outputs[0], readers) for node in loop.nodes if _is_worth_saving(node))
        chosen = [*(x for x in costly if regions[x.node] == ALWAYS), *_read_from_buffers(loop)]
        for x in dict.fromkeys(x for x in chosen if not varies(x.shape, loop.scope)):
            needed = regions[x.node]
            saved.append(x if needed == ALWAYS else cond(flags.of_any(needed.paths), x, zeros_like(x)))
    return replace(loop, stacks=(*loop.stacks, *(Stack(value, is_residual=True) for value in saved)))


def residual_in(stack: Stack) -> Value:
    """The value that a residual stands for. One in a branch is stored as zeros where it is not needed."""
    return stack.value.inputs[1] if isinstance(stack.value.op, Cond) else stack.value


def _read_from_buffers(loop: Scan) -> Iterator[Value]:
    """Keeping what the steps read of a buffer that is filled in place beats keeping its history."""
    buffers = Buffers(loop)
    for node in loop.nodes:
        if isinstance(node.op, Gather | Slice):
            # An array of an enclosing loop's step may prove to be such a buffer.
            array = node.inputs[0]
            if buffers.holds(array) or (array.node.scopes and not loop.owns(array)):
                yield node.outputs[0]
        elif isinstance(inner := node.op, Scan) and loop.may_stack and any(map(buffers.holds, node.inputs)):
            finals, stacked, _ = inner.results(node)
            holds = Buffers(inner).holds
            yield from (x for x, carry in zip(finals, inner.carries, strict=True) if not holds(carry.current))
            yield from (x for x, stack in zip(stacked, inner.stacks, strict=True) if not holds(stack.value))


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
        for value in node.inputs[:1] if isinstance(node.op, Annotation) else node.operands:
            readers.setdefault(value, []).append(node)
    return readers


def _end_of_sum(value: Value, readers: dict[Value, list[Node | None]]) -> Value:
    """Follow `value` while it is only added to others: one array then stands for ``x @ w + h @ u + b``."""
    while len(found := readers.get(value, [])) == 1 and (node := found[0]) is not None:
        result = node.outputs[0]
        match node.op:
            case Annotation() | Reshape():
                pass
            case Broadcast() if 1 not in repeated_axes(result):
                pass
            case Elementwise("add") if value.shape.count(1) == result.shape.count(1):
                pass
            case _:
                break
        value = result
    return value
