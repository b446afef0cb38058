"""Kernels and products that are launched one by one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from scanengine.gpu.allreduce import MeshAllreduce
from scanengine.gpu.mesh import WARP, Dimension, Mesh, power_of_two, unravel
from scanengine.gpu.tasks import Mask, Storing, ThreadTask, lower_task, with_atomic_adds
from scanengine.graph.dtypes import FLOAT16, compute_dtype
from scanengine.graph.sizes import Size, at_most, bounds, ceil_divide, less, maximum, minimum, product, total
from scanengine.loopir import ir
from scanengine.loopir.builder import Builder
from scanengine.loopir.walk import Copier
from scanengine.lowering import make_kernel
from scanengine.lowering.kernel import Access, AxisKind, Kernel, ReduceStore
from scanengine.lowering.program import Loop, MatmulCall
from scanengine.lowering.views import Buffer, Variable, View, row_major

_THREADS = 256
_BUSY_GRID = 1 << 15
"""So many threads keep a GPU busy."""
_FEW_TERMS = 4
_FEW_RESULTS = 1024
_TERMS_PER_BLOCK = 1 << 13
_MAX_PARTS = 256


class CudaKernel(NamedTuple):
    function: ir.Function
    blocks: Size
    threads: int
    resident_blocks: int = 0
    """If it is launched cooperatively: the most blocks that it may have, all of which must run at once."""

    @property
    def length(self) -> int:
        """Its statements, once its loops are unrolled. The time to compile it grows faster than that."""
        return _unrolled_length(self.function.body)

    def blocks_per_multiprocessor(self, multiprocessors: int) -> int:
        """Those that must fit. Aiming for more causes spills."""
        return max(-(-self.resident_blocks // multiprocessors), 1)


def _unrolled_length(block: ir.Block) -> int:
    bodies = (each for each in block if isinstance(each, ir.For | ir.If))
    inner = (_unrolled_length(x.body) * (x.unroll if isinstance(x, ir.For) else 1) for x in bodies)
    return len(block) + sum(inner)


class Clock(NamedTuple):
    """Tells a kernel its step, although a graph fixes its arguments: `lag` steps after that in `memory`."""

    loop: Loop
    memory: Buffer
    lag: Variable

    def told_to(self, kernel: CudaKernel) -> CudaKernel:
        out, function = Builder(), kernel.function
        position = self.loop.position(out.let(ir.Load(self.memory, 0)).size + self.lag.size)
        body = (*out.finish(), *Copier({self.loop.counter: position}).block(function.body))
        return kernel._replace(function=replace(function, body=body))


def cuda_kernel(work: Kernel | MatmulCall) -> CudaKernel:
    if isinstance(work, MatmulCall) and work.result.shape[-2] != 1:  # or a tile would be nearly all padding
        return _tiled(work)
    kernel = make_kernel.of_product(work) if isinstance(work, MatmulCall) else work
    atomic = with_atomic_adds(kernel)
    return _pointwise((atomic or kernel).normalised(), is_atomic=atomic is not None)


def _longest(kernel: Kernel, axes: Sequence[int]) -> int:
    return max(axes, key=lambda axis: bounds(kernel.shape[axis])[1])


def _lanes(kernel: Kernel, threads: int) -> tuple[int, int] | None:
    """A reduced axis, and how many threads share it for one result."""
    results, reduced = kernel.extent(AxisKind.PARALLEL), kernel.axes(AxisKind.REDUCED)
    if at_most(kernel.extent(AxisKind.REDUCED), _FEW_TERMS) or kernel.axes(AxisKind.SERIAL):
        return None
    lanes = _BUSY_GRID // power_of_two(results, _BUSY_GRID) if isinstance(results, int) else 8
    # Adjacent threads should read adjacent memory.
    is_last = kernel.kinds[-1] is AxisKind.REDUCED
    lanes = max(lanes, WARP) if is_last else min(lanes, threads // power_of_two(results, 8))
    axis = reduced[-1] if is_last and not at_most(kernel.shape[-1], WARP) else _longest(kernel, reduced)
    return axis, max(min(lanes, power_of_two(kernel.shape[axis], 2 * threads) // 2), 1)


class _Parts(NamedTuple):
    """Blocks that share a reduced axis. `stores` gives the kernel that one of them runs."""

    axis: int
    blocks: Size
    stores: Callable[[Size], Kernel]


def _pointwise(kernel: Kernel, *, is_atomic: bool = False, parts: _Parts | None = None) -> CudaKernel:
    """The mesh has a dimension for all the results together, and one for each reduced axis that is shared."""
    threads, results = (
        max(power_of_two(product(kernel.shape), _THREADS), WARP),
        kernel.extent(AxisKind.PARALLEL),
    )
    lanes = dict(filter(None, [_lanes(kernel, threads)]))
    blocks = {parts.axis: parts.blocks} if parts else {}
    width = threads // max(lanes.values(), default=1)
    along: dict[int | None, Dimension] = {
        axis: Dimension(blocks.get(axis, 1), lanes.get(axis, 1)) for axis in sorted({*lanes, *blocks})
    }
    whole: dict[int | None, Dimension] = {None: Dimension(ceil_divide(results, width), width)}
    along = whole | along if kernel.kinds[-1:] == (AxisKind.REDUCED,) else along | whole
    mesh, out, order = Mesh(list(along.values())), Builder(), list(along)
    if parts:
        kernel = parts.stores(mesh.block_at[order.index(parts.axis)])

    parallel, result = kernel.axes(AxisKind.PARALLEL), mesh.first_position(order.index(None), 1)
    firsts = dict(zip(parallel, unravel(out, result, [kernel.shape[x] for x in parallel]), strict=True))
    shape, masks = [1 if axis in parallel else n for axis, n in enumerate(kernel.shape)], {}
    for dimension, (axis, (count, step)) in enumerate(along.items()):
        if axis is not None:
            shape[axis] = ceil_divide(kernel.shape[axis], count * step)
            firsts[axis] = mesh.first_position(dimension, shape[axis])
            masks[axis] = Mask(firsts[axis], step, kernel.shape[axis])

    def own(access: Access) -> Access:
        offset = access.offset + total(first * access.strides[axis] for axis, first in firsts.items())
        strides = (stride * lanes.get(axis, 1) for axis, stride in enumerate(access.strides))
        return replace(access, offset=offset, strides=tuple(strides))

    reduced, exists = tuple(at for at, axis in enumerate(order) if axis is not None), less(result, results)
    storing = (
        Storing(exists * mesh.is_first(reduced))
        if isinstance(store, ReduceStore)
        else Storing(is_atomic=is_atomic)
        for store in kernel.stores
    )
    local = kernel.with_accesses(own)
    task = ThreadTask(
        tuple(shape),
        local.kinds,
        local.instructions,
        local.stores,
        local.origins,
        tuple(storing),
        masks,
        exists,
        reduced,
    )
    lower_task(out, task, allreduce := MeshAllreduce(mesh))
    return CudaKernel(mesh.function((*allreduce.declarations.finish(), *out.finish())), mesh.blocks, threads)


class TwoStages(NamedTuple):
    """A reduction in which each block folds some terms into `buffers`, and `rest` folds those."""

    first: CudaKernel
    buffers: Sequence[Buffer]
    rest: Sequence[Kernel]


def needs_two_stages(kernel: Kernel) -> bool:
    """Whether `kernel` has so few results, and may have so many terms, as to leave most of a GPU idle."""
    is_small = at_most(product(kernel.shape), 8 * _TERMS_PER_BLOCK) or kernel.extent(AxisKind.REDUCED) == 1
    is_narrow = at_most(kernel.extent(AxisKind.PARALLEL), _FEW_RESULTS)
    return is_narrow and not is_small and not kernel.axes(AxisKind.SERIAL)


def in_two_stages(kernel: Kernel) -> TwoStages:
    kernel = kernel.normalised()
    axis, parallel, origin = (
        _longest(kernel, kernel.axes(AxisKind.REDUCED)),
        kernel.axes(AxisKind.PARALLEL),
        kernel.origins[0],
    )
    wanted = ceil_divide(product(kernel.shape), _TERMS_PER_BLOCK)
    count = maximum(minimum(wanted, minimum(kernel.shape[axis], _MAX_PARTS)), 1)
    shape = tuple(size if at in parallel else 1 for at, size in enumerate(kernel.shape))
    strides = tuple(n if at in parallel else 0 for at, n in enumerate(row_major(shape)))
    partials = {
        store: Buffer(compute_dtype(store.access.source.dtype), (count, *shape), "partial results", origin)
        for store in kernel.stores
        if isinstance(store, ReduceStore)
    }

    def storing_partials(part: Size) -> Kernel:
        stores = (
            replace(x, access=Access(partials[x], part * product(shape), strides))
            if isinstance(x, ReduceStore)
            else x
            for x in kernel.stores
        )
        return replace(kernel, stores=tuple(stores))

    rest = [
        make_kernel.reduce_rows(
            buffer.whole(), View(x.access.source, x.access.offset, shape, x.access.strides), x.kind, origin
        )
        for x, buffer in partials.items()
    ]
    return TwoStages(
        _pointwise(kernel, parts=_Parts(axis, count, storing_partials)), list(partials.values()), rest
    )


def _tiled(work: MatmulCall) -> CudaKernel:
    """A block for each tile of the result. The code is in ``product.cuh``."""
    *batch, m, n = work.result.shape
    # A step's product has few rows. Small tiles give it enough blocks to fill the device.
    tile, side = (16, 8) if at_most(m, 128) or at_most(n, 32) else (64, 16)
    if work.a.source.dtype == FLOAT16:
        routine, threads = ir.Routine("half_product_tile", constants=(tile,)), tile * 2
    else:
        routine, threads = ir.Routine("product_tile", constants=(side, tile // side)), side**2
    grid = (*batch, ceil_divide(m, tile), ceil_divide(n, tile))
    mesh = Mesh([*(Dimension(blocks, 1) for blocks in grid), Dimension(1, threads)])
    *items, row, column, _ = mesh.block_at
    arguments: list[ir.Argument] = [m, n, work.a.shape[-1], row, column]
    for view in (work.a, work.b, work.result):
        skipped = total(item * stride for item, stride in zip(items, view.strides, strict=False))
        arguments += [ir.Address(view.buffer, view.offset + skipped), *view.strides[-2:]]
    return CudaKernel(mesh.function((ir.Call(routine, tuple(arguments)),)), mesh.blocks, threads)
