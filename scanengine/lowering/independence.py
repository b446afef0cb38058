"""The axes along which a loop's batch items are independent, so each can go through all the steps alone."""

from __future__ import annotations

from collections.abc import Sequence

from scanengine.graph.node import Node, Value, scalars_in
from scanengine.graph.sizes import Shape
from scanengine.lowering.kernel import AxisKind, Kernel
from scanengine.lowering.program import Statement, flattened
from scanengine.lowering.schedule import NEED_NO_KERNEL, without_ones
from scanengine.ops.control import Cond, Guard
from scanengine.ops.gather import Gather, Scatter
from scanengine.ops.leaves import Iota
from scanengine.ops.movement import Broadcast, Reshape, repeated_axes
from scanengine.ops.product import MatMul
from scanengine.ops.scan import Scan


def batch_axes(loop: Scan, body: Sequence[Statement]) -> Shape:
    """The most leading axes that all the steps' work has and none of it crosses, axes of 1 aside."""
    kernels = [each for each in flattened(body) if isinstance(each, Kernel)]
    kept = [*(carry.current for carry in loop.carries), *loop.step_results()]
    axes = without_ones(kept[0].shape) if kept else ()
    count = 0
    while count < len(axes):
        batch = axes[: count + 1]
        if not (_private_values(loop, batch) and all(_leads_with(each, batch) for each in kernels)):
            break
        count += 1
    return axes[:count]


def _leads_with(kernel: Kernel, batch: Shape) -> bool:
    """A tile cuts a kernel's grid, which need not lead as its result does: a sum's has the axes summed."""
    leading = kernel.leading_axes(len(batch))
    is_reduced = any(kernel.kinds[axis] is AxisKind.REDUCED for axis in leading)
    return tuple(kernel.shape[axis] for axis in leading) == batch and not is_reduced


def _private_values(loop: Scan, batch: Shape) -> set[Value]:
    """What the steps write, if each item of `batch` has a part of it to itself. Any may read the rest."""
    private = {carry.current for carry in loop.carries}
    if not all(_batch_end(value, batch) for value in (*private, *loop.step_results())):
        return set()
    for node in loop.nodes:
        if any(loop.owns(x) and x is not loop.step for x in scalars_in(node.sizes)):
            return set()
        if private.isdisjoint(node.inputs) and _is_surely_a_view(node):
            continue
        end = _batch_end(node.outputs[0], batch)
        if not (end and _keeps_items_apart(node, end, loop, private)):
            return set()
        private.add(node.outputs[0])
    return private | set(loop.step_results())


def _batch_end(value: Value, batch: Shape) -> int:
    """How many leading axes of `value` make up `batch`, or 0 if none do."""
    return next((end for end in range(value.ndim + 1) if without_ones(value.shape[:end]) == batch), 0)


def _is_surely_a_view(node: Node) -> bool:
    if isinstance(node.op, Reshape):
        return without_ones(node.inputs[0].shape) == without_ones(node.outputs[0].shape)
    return isinstance(node.op, NEED_NO_KERNEL)


def _counts_rows(index: Value) -> bool:
    """Whether ``index[i, ...]`` is ``i``."""
    rows = index.shape[:1]
    while isinstance(index.op, Broadcast | Reshape) and rows and index.shape[:1] == rows:
        if isinstance(index.op, Broadcast) and repeated_axes(index)[0] != 0:
            return False
        index = index.inputs[0]
    return isinstance(index.op, Iota) and index.shape == rows


def _keeps_items_apart(node: Node, end: int, loop: Scan, private: set[Value]) -> bool:
    """The first `end` axes of the result are the batch."""
    result = node.outputs[0]
    leading = result.shape[:end]
    is_aligned = all(x.shape[:end] == leading for x in node.inputs if x in private)
    match node.op:
        case Scan() | Cond() | Guard():
            return False
        case Reshape():
            return _batch_end(node.inputs[0], without_ones(leading)) > 0
        case MatMul() if end != 1 or result.ndim != 2 or loop.owns(node.inputs[1]):
            return False  # a tile takes rows of one product with fixed weights
        case Scatter(0) if end == 1 and _counts_rows(node.inputs[2]):
            return node.inputs[2].shape[0] == leading[0] and is_aligned
        case Gather(0) if end == 1 and _counts_rows(node.inputs[1]) and node.inputs[0].shape[0] == leading[0]:
            return is_aligned
        case Scatter():
            return False
    own = [at for at, x in enumerate(node.inputs) if x in private]
    sources = ((axis, node.op.source_axes(result, axis)) for axis in range(end) if leading[axis] != 1)
    return is_aligned and all(
        found is not None and all(found.get(at) == axis for at in own) for axis, found in sources
    )
