"""From nodes and views to kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from scanengine.graph.node import Node, Value
from scanengine.graph.origin import Origin
from scanengine.graph.sizes import Shape, Size
from scanengine.lowering.kernel import (
    Access,
    Accumulate,
    Apply,
    AxisKind,
    Kernel,
    Load,
    Lookup,
    PrefixStore,
    ReduceStore,
    Store,
    Write,
)
from scanengine.lowering.program import MatmulCall
from scanengine.lowering.schedule import Task, full_shape
from scanengine.lowering.views import IotaSource, View
from scanengine.ops.elementwise import Elementwise
from scanengine.ops.gather import Gather, Scatter
from scanengine.ops.reduce import Reduce
from scanengine.ops.slices import SetSlice, window_of

ViewOf = Callable[[Value], View]


def _access(view: View) -> Access:
    return Access(view.source, view.offset, view.strides)


def _strides_in(shape: Shape, own: Shape, strides: Shape) -> Shape:
    """The strides of an array of shape `own` over the grid of `shape`, which has no axes of 1."""
    return tuple(
        0 if n == 1 else stride for size, n, stride in zip(shape, own, strides, strict=True) if size != 1
    )


def _counted_axis(index: View, size: Size) -> int | None:
    """The axis along which `index` just counts through all `size` positions, as in `take_along_axis`."""
    moving = [axis for axis, stride in enumerate(index.strides) if stride != 0 and index.shape[axis] != 1]
    is_range = isinstance(index.source, IotaSource) and index.offset == 0 and len(moving) == 1
    return moving[0] if is_range and (index.shape[moving[0]], index.strides[moving[0]]) == (size, 1) else None


def _indexed(
    view: View, axis: int, indices: Sequence[View | None], rank: int, load: Callable[[int], int]
) -> tuple[Shape, tuple[Lookup, ...]]:
    """The strides and the lookups of ``view[:, ..., i, j]``. `load` gives the instruction for an index."""
    along: list[Size] = [0] * rank
    lookups = []
    for at, index in enumerate(indices):
        size, stride = view.shape[axis + at], view.strides[axis + at]
        if index and (counted := _counted_axis(index, size)) is not None:
            along[counted] += stride
        else:
            lookups.append(Lookup(load(at), size, stride))
    return (*view.strides[:axis], *along, *view.strides[axis + len(indices) :]), tuple(lookups)


def _spread(sizes: Shape, axis: int, rank: int, filler: Size) -> Shape:
    return (*[filler] * axis, *sizes, *[filler] * (rank - axis - len(sizes)))


class _Fusion:
    def __init__(self, view_of: ViewOf) -> None:
        self._view_of = view_of
        self.instructions: dict[Load | Apply, int] = {}
        self.computed: dict[Value, int] = {}

    def _emit(self, instruction: Load | Apply) -> int:
        return self.instructions.setdefault(instruction, len(self.instructions))

    def _operand(self, x: Value, shape: Shape, axis: int = 0) -> int:
        """`x`, whose axes line up with those of `shape` from `axis` on."""
        if x in self.computed:
            return self.computed[x]
        view = self._view_of(x)
        own, strides = _spread(x.shape, axis, len(shape), 1), _spread(view.strides, axis, len(shape), 0)
        return self._emit(Load(Access(view.source, view.offset, _strides_in(shape, own, strides))))

    def compute(self, node: Node) -> int:
        shape = full_shape(node)
        match node.op:
            case Elementwise(function, dtype):
                return self._emit(Apply(function, dtype, tuple(self._operand(x, shape) for x in node.inputs)))
            case Gather(axis):
                view, indices = self._view_of(node.inputs[0]), node.inputs[1:]
                stored = [None if index in self.computed else self._view_of(index) for index in indices]
                strides, lookups = _indexed(
                    view, axis, stored, indices[0].ndim, lambda at: self._operand(indices[at], shape, axis)
                )
                return self._emit(
                    Load(Access(view.source, view.offset, _strides_in(shape, shape, strides), lookups))
                )
        passed_on = node.inputs[isinstance(node.op, SetSlice)]  # what is reduced, reshaped or written
        return self._operand(passed_on, passed_on.shape)


def _store(node: Node, instruction: int, access: Access) -> Store:
    if isinstance(node.op, Reduce):
        return ReduceStore(instruction, access, node.op.kind)
    return (Accumulate if node.op == SetSlice(adds=True) else Write)(instruction, access)


def fused(task: Task, view_of: ViewOf, stored: Mapping[Value, View]) -> Kernel:
    """The kernel for `task`, which writes those of its values that are in `stored`."""
    fusion = _Fusion(view_of)
    stores = []
    for node in task.nodes:
        [value] = node.outputs
        fusion.computed[value] = fusion.compute(node)
        if view := stored.get(value):
            shape = value.shape
            if isinstance(node.op, SetSlice):
                view, shape = view.sliced(window_of(node)), full_shape(node)
            access = Access(view.source, view.offset, _strides_in(full_shape(node), shape, view.strides))
            stores.append(_store(node, fusion.computed[value], access))
    reduced = task.reduced or ()
    kinds = tuple(
        AxisKind.REDUCED if axis in reduced else AxisKind.PARALLEL for axis in range(len(task.grid))
    )
    origins = tuple(node.origin for node in task.nodes)
    return Kernel(task.grid, kinds, tuple(fusion.instructions), tuple(stores), origins)


def _moving(
    source: View, store: Store, origin: Origin, shape: Shape, special: Mapping[int, AxisKind]
) -> Kernel:
    kinds = tuple(special.get(axis, AxisKind.PARALLEL) for axis in range(len(shape)))
    return Kernel(shape, kinds, (Load(_access(source)),), (store,), (origin,))


def copy(source: View, target: View, origin: Origin) -> Kernel:
    return _moving(source, Write(0, _access(target)), origin, target.shape, {})


def cumsum(source: View, target: View, axis: int, origin: Origin) -> Kernel:
    return _moving(source, PrefixStore(0, _access(target)), origin, target.shape, {axis: AxisKind.SERIAL})


def reduce_rows(source: View, target: View, kind: str, origin: Origin) -> Kernel:
    """`target` lacks the first axis of `source`."""
    store = ReduceStore(0, Access(target.source, target.offset, (0, *target.strides)), kind)
    return _moving(source, store, origin, source.shape, {0: AxisKind.REDUCED})


def scatter(node: Node, view_of: ViewOf, target: View) -> Kernel:
    assert isinstance(node.op, Scatter)
    _, part, *indices = node.inputs
    axis, rank = node.op.axis, indices[0].ndim
    views, loads = [view_of(index) for index in indices], list[Load]()

    def load(at: int) -> int:
        loads.append(
            Load(Access(views[at].source, views[at].offset, _spread(views[at].strides, axis, part.ndim, 0)))
        )
        return len(loads) - 1

    strides, lookups = _indexed(target, axis, views, rank, load)
    store = (Accumulate if node.op.adds else Write)(
        len(loads), Access(target.source, target.offset, strides, lookups)
    )
    may_meet = [axis <= each < axis + rank and strides[each] == 0 for each in range(part.ndim)]
    kinds = tuple(AxisKind.SERIAL if each else AxisKind.PARALLEL for each in may_meet)
    return Kernel(part.shape, kinds, (*loads, Load(_access(view_of(part)))), (store,), (node.origin,))


def of_product(product: MatmulCall) -> Kernel:
    """On the axes ``[..., rows, columns, depth]``."""
    a, b, c = product.a, product.b, product.result
    left = Access(a.source, a.offset, (*a.strides[:-1], 0, a.strides[-1]))
    right = Access(b.source, b.offset, (*b.strides[:-2], 0, b.strides[-1], b.strides[-2]))
    return Kernel(
        product.shape,
        (*[AxisKind.PARALLEL] * len(c.shape), AxisKind.REDUCED),
        (Load(left), Load(right), Apply("multiply", c.source.dtype, (0, 1))),
        (ReduceStore(2, Access(c.source, c.offset, (*c.strides, 0)), "sum"),),
        (product.origin,),
    )
