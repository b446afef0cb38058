"""What each op assumes of its operands, for the verifier. A rule yields what is wrong with a node.

Only the first problem is used, so a later check may rely on the earlier ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from scanengine.graph.dtypes import BOOL, INDEX, STORAGE_ONLY, DType
from scanengine.graph.node import Node, Op, TensorType, Value, varies
from scanengine.graph.sizes import Shape, Size, product
from scanengine.ops import annotations as notes
from scanengine.ops.allreduce import Allreduce
from scanengine.ops.control import Cond, Guard
from scanengine.ops.custom import CustomDerivative
from scanengine.ops.elementwise import Elementwise
from scanengine.ops.gather import Gather, Scatter
from scanengine.ops.leaves import Constant, FromSize, Input, Iota, Lanes, Parameter, Undefined
from scanengine.ops.linalg import LU, Cholesky, LogAbsDet, Solve, SolveTriangular
from scanengine.ops.movement import Assume, Broadcast, Reshape, Transpose, repeated_axes
from scanengine.ops.order import OfLines, SearchSorted, TopK
from scanengine.ops.product import MatMul
from scanengine.ops.reduce import COMBINERS, CumSum, Reduce
from scanengine.ops.scalar_functions import FUNCTIONS
from scanengine.ops.scan import Scan
from scanengine.ops.slices import Concat, SetSlice, Slice, window_of

Problems = Iterator[str]


class SizesDisagree(str):
    """A problem that the user's program may have too, if a guard stops it first."""


def _disagree(a: Size, b: Size) -> bool:
    """Whether two sizes are sure to differ. Other spellings are trusted to agree."""
    return isinstance(difference := a - b, int) and difference != 0


def _same_shape(what: str, found: Shape, wanted: Shape) -> Problems:
    if len(found) != len(wanted):
        yield f"{what} has rank {len(found)}, not {len(wanted)}"
    if any(map(_disagree, found, wanted)):
        yield SizesDisagree(f"{what} has the shape {list(found)}, not {list(wanted)}")


def _dtype(what: str, found: DType, wanted: DType) -> Problems:
    if found != wanted:
        yield f"{what} is {found}, not {wanted}"


def same_type(what: str, found: TensorType, wanted: TensorType) -> Problems:
    yield from _dtype(what, found.dtype, wanted.dtype)
    yield from _same_shape(what, found.shape, wanted.shape)


def _counts(node: Node, inputs: int, sizes: int = 0) -> Problems:
    if (len(node.inputs), len(node.sizes)) != (inputs, sizes):
        yield f"it has {len(node.inputs)} inputs and {len(node.sizes)} sizes, not {inputs} and {sizes}"


def _axes(axes: Sequence[int], x: Value) -> Problems:
    if len(set(axes)) != len(axes) or not all(0 <= axis < x.ndim for axis in axes):
        yield f"{list(axes)} are not distinct axes of {x!r}"


def _computable(x: Value) -> Problems:
    if x.dtype in STORAGE_ONLY:
        yield f"it would accumulate in {x.dtype}, which is only for storage"


def _leaf(node: Node) -> Problems:
    sizes = (
        len(node.sizes)
        if isinstance(node.op, Parameter | Undefined)
        else isinstance(node.op, FromSize | Iota)
    )
    yield from _counts(node, 0, sizes)


def _annotation(node: Node) -> Problems:
    if isinstance(node.op, notes.Require | Guard) and not node.sizes:
        yield "it has no condition"
    if isinstance(node.op, CustomDerivative):
        for x, cotangent in zip(node.op.differentiable_inputs(node), node.op.rule, strict=True):
            yield from same_type("a cotangent", cotangent.type, x.type) if cotangent else ()


def _elementwise(node: Node) -> Problems:
    op = node.op
    assert isinstance(op, Elementwise)
    row, [result] = FUNCTIONS[op.function], node.outputs
    yield from _counts(node, row.arity)
    operands = node.inputs[op.function == "where" :]
    if op.function == "where":
        yield from _dtype("the condition", node.inputs[0].dtype, BOOL)
    for x in operands:
        yield from _dtype("an operand", x.dtype, operands[0].dtype)
    if op.function != "cast":
        yield from _dtype("the result", result.dtype, BOOL if row.is_predicate else operands[0].dtype)
    for x in node.inputs:
        stretched = [b if a == 1 else a for a, b in zip(x.shape, result.shape, strict=False)]
        yield from _same_shape("an operand", (*stretched, *x.shape[result.ndim :]), result.shape)


def _reshape(node: Node) -> Problems:
    yield from _counts(node, 1, len(node.sizes))
    [x] = node.inputs
    if isinstance(node.op, Assume):
        yield from _same_shape("the operand", x.shape, node.sizes)
    if _disagree(product(x.shape), product(node.sizes)):
        yield SizesDisagree(f"{x!r} does not fill the shape {list(node.sizes)}")


def _transpose(node: Node) -> Problems:
    assert isinstance(node.op, Transpose)
    yield from _counts(node, 1)
    if sorted(node.op.axes) != list(range(node.inputs[0].ndim)):
        yield f"{list(node.op.axes)} is no permutation of the axes of {node.inputs[0]!r}"


def _broadcast(node: Node) -> Problems:
    yield from _counts(node, 1, 2 * node.inputs[0].ndim)
    [x], [result] = node.inputs, node.outputs
    axes = zip(x.shape, result.shape, repeated_axes(result), strict=True)
    wanted = (1 if flag == 1 else after if flag == 0 else before for before, after, flag in axes)
    yield from _same_shape("the operand", x.shape, tuple(wanted))


def _slice(node: Node) -> Problems:
    base = node.inputs[0]
    yield from _counts(node, 2 if isinstance(node.op, SetSlice) else 1, 3 * base.ndim)
    window = window_of(node)
    for part in node.inputs[1:]:
        yield from same_type("the part", part.type, TensorType(base.dtype, tuple(s.length for s in window)))
    for (start, length, step), size in zip(window, base.shape, strict=True):
        ends = (start, start + (length - 1) * step) if isinstance(length, int) and length > 0 else ()
        if any(isinstance(room, int) and room < 0 for at in ends for room in (at, size - 1 - at)):
            yield SizesDisagree(f"{length} positions from {start} by {step} leave an axis of {size}")


def _concat(node: Node) -> Problems:
    assert isinstance(node.op, Concat)
    axis, [result] = node.op.axis, node.outputs
    for x in node.inputs:
        yield from _axes([axis], x)
        shape = (*result.shape[:axis], x.shape[axis], *result.shape[axis + 1 :])
        yield from same_type("a part", x.type, TensorType(result.dtype, shape))


def _indexing(node: Node) -> Problems:
    op = node.op
    assert isinstance(op, Gather | Scatter)
    base, indices = node.inputs[0], node.inputs[2 if isinstance(op, Scatter) else 1 :]
    if not indices:
        yield "it has no index"
    yield from _axes(range(op.axis, op.axis + len(indices)), base)
    for index in indices:
        yield from same_type("an index", index.type, TensorType(INDEX, indices[0].shape))
    if isinstance(op, Scatter):
        yield from same_type("the part", node.inputs[1].type, Gather(op.axis).infer((), base, *indices))


def _matmul(node: Node) -> Problems:
    yield from _counts(node, 2)
    a, b = node.inputs
    if min(a.ndim, b.ndim) < 2:
        yield "an operand is no matrix"
    wanted = TensorType(a.dtype, (*a.shape[:-2], a.shape[-1], b.shape[-1]))
    yield from same_type("the second operand", b.type, wanted)
    yield from _computable(a)


def _linalg(node: Node) -> Problems:
    has_right, has_factors = (isinstance(node.op, x) for x in (Solve | SolveTriangular, Solve | LogAbsDet))
    yield from _counts(node, 1 + has_right + has_factors)
    a = node.inputs[0]
    if not a.is_float or min(x.ndim for x in node.inputs) < 2:
        yield "an operand is no matrix of floats"
    yield from _same_shape("the matrix", a.shape, (*a.shape[:-1], a.shape[-2]))
    if has_right:
        b = node.inputs[1]
        yield from same_type("the right-hand side", b.type, TensorType(a.dtype, (*a.shape[:-1], b.shape[-1])))
    if has_factors:
        yield from same_type("the factorisation", node.inputs[-1].type, LU().infer((), a))
    yield from _computable(a)


def _reduction(node: Node) -> Problems:
    op = node.op
    assert isinstance(op, Reduce | CumSum)
    yield from _counts(node, 1)
    if isinstance(op, Reduce) and op.kind not in COMBINERS:
        yield f"there is no reduction {op.kind!r}"
    yield from _axes(op.axes if isinstance(op, Reduce) else [op.axis], node.inputs[0])
    yield from _computable(node.inputs[0])


def _of_lines(node: Node) -> Problems:
    yield from _counts(node, 1 + isinstance(node.op, SearchSorted), isinstance(node.op, TopK))
    first = node.inputs[0]
    for x in node.inputs:
        yield from _axes([x.ndim - 1], x)
        yield from same_type("an operand", x.type, TensorType(first.dtype, (*first.shape[:-1], x.shape[-1])))
    yield from _computable(first)


def _all_sum(node: Node) -> Problems:
    if node.inputs[0].ndim != 1 or not node.inputs[0].is_float:
        yield f"{node.inputs[0]!r} is no vector of floats"


def _cond(node: Node) -> Problems:
    yield from _counts(node, 3, len(node.sizes))
    condition, *branches = node.inputs
    yield from same_type("the condition", condition.type, TensorType(BOOL, ()))
    for branch in branches:  # which may differ in their sizes
        yield from _dtype("a branch", branch.dtype, node.outputs[0].dtype)
        if branch.ndim != len(node.sizes):
            yield f"a branch has rank {branch.ndim}, not {len(node.sizes)}"


def _scan(node: Node) -> Problems:
    loop = node.op
    assert isinstance(loop, Scan)
    yield from _scan_scopes(node, loop)
    yield from same_type("the step", loop.step.type, TensorType(INDEX, ()))
    for carry in loop.carries:
        yield from same_type("the initial value of a carry", carry.initial.type, carry.current.type)
        yield from same_type("the next value of a carry", carry.next.type, carry.current.type)
    for sequence in loop.sequences:
        rows = TensorType(sequence.row.dtype, (loop.length, *sequence.row.shape))
        yield from same_type("a sequence", sequence.source.type, rows)
    if loop.stop is not None:
        yield from same_type("the stop", loop.stop.type, TensorType(BOOL, ()))
        if loop.reverse:
            yield "a reversed loop has a stop"


def _scan_scopes(node: Node, loop: Scan) -> Problems:
    parameters = set(loop.parameters())
    if len(parameters) != len(loop.parameters()):
        yield "a parameter is listed twice"
    if not all(isinstance(x.op, Parameter) and x.op.scope is loop.scope for x in parameters):
        yield "a parameter does not belong to it"
    for x in loop.reads:
        if isinstance(x.op, Parameter) and x.op.scope is loop.scope and x not in parameters:
            yield f"its step reads {x!r}, a parameter that it does not have"
    if any(map(loop.owns, node.operands)):
        yield "its length, an initial value or a sequence depends on its own steps"
    if any(outer.serial >= loop.scope.serial for outer in node.scopes):
        yield "its scope is older than that of a loop around it"
    for x in (*parameters, *(carry.next for carry in loop.carries), *(each.value for each in loop.stacks)):
        if varies(x.shape, loop.scope):
            yield f"the shape of {x!r} varies by step"


_RULES: dict[type[Op], Callable[[Node], Problems]] = {
    Allreduce: _all_sum,
    Assume: _reshape,
    Broadcast: _broadcast,
    Concat: _concat,
    Cond: _cond,
    Constant: _leaf,
    Elementwise: _elementwise,
    FromSize: _leaf,
    Gather: _indexing,
    Guard: _annotation,
    Input: _leaf,
    Iota: _leaf,
    Lanes: _leaf,
    Undefined: _leaf,
    MatMul: _matmul,
    OfLines: _of_lines,
    Parameter: _leaf,
    Reduce: _reduction,
    Reshape: _reshape,
    CumSum: _reduction,
    Scan: _scan,
    Scatter: _indexing,
    SetSlice: _slice,
    Slice: _slice,
    Transpose: _transpose,
    notes.Annotation: _annotation,
    **dict.fromkeys((LU, Cholesky, LogAbsDet, Solve, SolveTriangular), _linalg),
}


def rule_of(op: Op) -> Callable[[Node], Problems] | None:
    return next((_RULES[kind] for kind in type(op).__mro__ if kind in _RULES), None)
