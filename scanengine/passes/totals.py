"""Keeping a gradient's running totals in float64. In float32, a million steps would drift by 1%."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from scanengine.graph.dtypes import BOOL, FLOAT32, FLOAT64
from scanengine.graph.node import Node, TensorType, Value, apply
from scanengine.graph.sizes import at_most, less, product
from scanengine.graph.walk import ancestors, users_in
from scanengine.ops.control import Cond, cond
from scanengine.ops.elementwise import Elementwise, cast
from scanengine.ops.gather import Scatter
from scanengine.ops.leaves import from_size
from scanengine.ops.movement import Reshape, is_filled_with
from scanengine.ops.scan import Carry, Scan
from scanengine.ops.slices import SetSlice
from scanengine.passes.rewrite import PassTarget, Rewriter, Roots, rewrite_ops

_FEW_TERMS = 1 << 13
"""So many equal terms drift by about 1e-4."""
_LARGE_TABLE = 1 << 16
"""A total of so many elements would leave the cache if it were widened, and slow every step."""


def widen_totals(roots: Roots, target: PassTarget) -> Roots:
    wide: set[Value] = set()
    # An enclosing loop is the later node, and its totals take in those of the loops inside.
    for node in reversed(ancestors(roots, bodies=True)):
        if isinstance(loop := node.op, Scan) and loop.is_gradient:
            for carry in loop.carries:
                if carry.current.dtype == FLOAT32 and carry.current not in wide:
                    sums = _partial_sums(loop, carry)
                    wide |= sums if _is_worth_widening(node, carry, sums) else set()
    return _Widening(wide).run(roots) if wide else roots


def widen_scatters(roots: Roots, target: PassTarget) -> Roots:
    """The same for the gradient of one lookup of many indices. Their number decides, at run time."""
    return rewrite_ops(roots, lambda op: isinstance(op, Scatter) and op.is_gradient, _widened_scatter)


def _widened_scatter(node: Node) -> Value | None:
    [result, *_] = node.outputs
    if result.dtype != FLOAT32:
        return None
    base, part, *indices = node.inputs
    count = product(base.shape)
    is_long = less(_FEW_TERMS, product(indices[0].shape)) * less(count, product(part.shape))
    if is_long == 0 or at_most(_LARGE_TABLE, count):
        return None
    wide = cast(apply(node.op, [cast(base, FLOAT64), cast(part, FLOAT64), *indices]), FLOAT32)
    return cond(cast(from_size(is_long), BOOL), wide, result)


def _partial_sums(loop: Scan, carry: Carry) -> set[Value]:
    """The values that `carry` goes through in a step, or none if anything reads them but to add to them."""
    users = users_in(loop.nodes)
    own, pending, inner = {carry.current}, [carry.current], set[Value]()
    while pending:
        for node in users[total := pending.pop()]:
            result = node.outputs[0]
            if isinstance(node.op, Scan):
                threaded = [each for each in node.op.carries if each.initial is total]
                if node.inputs.count(total) != 1 or not threaded:
                    return set()
                if not (sums := _partial_sums(node.op, threaded[0])):
                    return set()
                result, inner = node.outputs[node.op.carries.index(threaded[0])], inner | sums
            elif not _adds_to(total, node):
                return set()
            if result not in own:
                own.add(result)
                pending.append(result)
    return own | inner if [x for x in loop.step_results() if x in own] == [carry.next] else set()


def _adds_to(total: Value, node: Node) -> bool:
    match node.op:
        case Elementwise("add"):
            return total.shape == node.outputs[0].shape
        case Scatter(adds=True) | SetSlice(adds=True):
            return total is not node.inputs[1]
    return isinstance(node.op, Cond | Reshape)


def _is_worth_widening(node: Node, carry: Carry, sums: set[Value]) -> bool:
    if not any(isinstance(x.op, Scatter | SetSlice) for x in sums):
        return len(sums) > 1 and not at_most(_LARGE_TABLE, product(carry.current.shape))
    count = product(carry.current.shape)
    is_large = at_most(_LARGE_TABLE, count) or at_most(node.sizes[0], count)
    # To convert a total that an enclosing loop passes on would cost all of it at each of its steps.
    return not is_large and (not node.scopes or is_filled_with(carry.initial, 0))


class _Widening(Rewriter):
    def __init__(self, wide: set[Value]) -> None:
        super().__init__()
        self._wide = wide

    def type_of(self, old: Value) -> TensorType:
        found = super().type_of(old)
        return found._replace(dtype=FLOAT64) if old in self._wide else found

    def visit(self, node: Node) -> Sequence[Value | None]:
        if isinstance(node.op, Scan):
            loop = node.op.rebuilt(self)
            carries = tuple(c._replace(initial=cast(c.initial, c.current.dtype)) for c in loop.carries)
            pairs = zip(node.outputs, replace(loop, carries=carries).run().flat(), strict=True)
            return [new if old in self._wide else cast(new, old.dtype) for old, new in pairs]
        if node.outputs[0] not in self._wide:
            return super().visit(node)
        op = replace(node.op, dtype=FLOAT64) if isinstance(node.op, Elementwise) else node.op
        inputs = [cast(x, FLOAT64) if x.is_float else x for x in self.values(node.inputs)]
        return [apply(op, inputs, self.sizes(node.sizes))]
