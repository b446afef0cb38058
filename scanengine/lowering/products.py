"""Lowering matrix products: to packed weights inside a loop, and otherwise to a plain product."""

from __future__ import annotations

from collections.abc import Callable

from scanengine.graph.node import Node, Value
from scanengine.graph.sizes import at_most, ceil_divide, product
from scanengine.lowering.block import BlockLowering
from scanengine.lowering.program import MatmulCall, Pack, Reserve
from scanengine.lowering.views import Buffer, View
from scanengine.ops.product import MatMul

_LARGEST_INLINE = 8192


def lower_product(here: BlockLowering, node: Node) -> View:
    assert isinstance(node.op, MatMul)
    a, b = node.inputs
    [value] = node.outputs
    machine = here.context.machine
    is_packed = bool(machine.panel_bytes and here.parent) and b.ndim == 2 and not here.is_local(b)
    is_inline = bool(machine.panel_bytes and here.parent) and _is_small(
        a, b, machine.panel_bytes if is_packed else None
    )
    suits: Callable[[View], bool] = _suits_blas if machine.needs_blas_layout else lambda view: True
    if is_inline:
        is_packed, left, right = False, _in_memory(here, a, lambda view: True), _with_plain_rows(here, b)
    else:
        left = _in_memory(here, a, _has_plain_rows if is_packed else suits)
        right = _packed(here, b) if is_packed else _in_memory(here, b, suits)
    target = here.target(value)
    result = target if _has_plain_rows(target) and target.is_ascending else here.allocate(value)
    here.emit(MatmulCall(left, right, result, node.origin, is_packed, node.op.is_hoisted, is_inline))
    return result


def _is_small(a: Value, b: Value, panel_bytes: int | None) -> bool:
    """Weights that fill a panel are packed all the same, unless the call would outweigh the product."""
    is_known = b.ndim == 2 and all(isinstance(size, int) and size > 0 for size in (*a.shape, *b.shape))
    is_narrow = panel_bytes is None or at_most(b.shape[-1] * b.dtype.itemsize + 1, panel_bytes)
    most = _LARGEST_INLINE if is_narrow else _LARGEST_INLINE // 2
    return is_known and at_most(product(a.shape) * b.shape[-1], most)


def _with_plain_rows(here: BlockLowering, b: Value) -> View:
    """An invariant is copied once, before the loop."""
    if here.is_local(b) or here.parent is None:
        return _in_memory(here, b, _has_plain_rows)
    if b not in here.row_major:
        with here.parent.under(here.when_needed(b)):
            here.row_major[b] = _in_memory(here.parent, b, _has_plain_rows)
    return here.row_major[b]


def _has_plain_rows(view: View) -> bool:
    return view.has_unit_stride(-1)


def _suits_blas(view: View) -> bool:
    matrix = View(view.source, 0, view.shape[-2:], view.strides[-2:])
    return matrix.is_ascending and (matrix.has_unit_stride(0) or matrix.has_unit_stride(1))


def _in_memory(here: BlockLowering, value: Value, suits: Callable[[View], bool]) -> View:
    view = here.view(value)
    return view if isinstance(view.source, Buffer) and suits(view) else here.dense_copy(value)


def _packed(here: BlockLowering, weights: Value) -> View:
    """`weights` in panels, packed once before the loop that `here` is the body of."""
    outside, panel_bytes = here.parent, here.context.machine.panel_bytes
    assert outside is not None and panel_bytes is not None
    if weights not in here.packed:
        with outside.under(here.when_needed(weights)):
            matrix = _in_memory(outside, weights, lambda view: True)
            (k, n), width = matrix.shape, panel_bytes // weights.dtype.itemsize
            origin, name = weights.node.origin, f"packed {weights.name or 'weights'}"
            buffer = Buffer(weights.dtype, (ceil_divide(n, width), k, width), name, origin)
            outside.emit(Reserve(buffer))
            outside.emit(Pack(matrix, buffer, origin))
        here.packed[weights] = buffer
    return here.packed[weights].whole()
