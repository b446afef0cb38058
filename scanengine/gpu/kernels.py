"""Kernels and products that are launched one by one. Each strides over its grid, so any grid will do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from scanengine.gpu.pieces import Cut, Piece, as_kernel
from scanengine.gpu.points import MAX_THREADS, WARP, Points, Threads, power_of_two, unravel, with_atomic_adds
from scanengine.graph.sizes import Atom, Size, at_most, ceil_divide, leaves, maximum, minimum, product
from scanengine.lowering import kernels
from scanengine.lowering.c_source import Writer, memory_type
from scanengine.lowering.kernel import Access, AxisKind, Kernel, ReduceStore
from scanengine.lowering.program import Loop, Product, buffers_of, sizes_of
from scanengine.lowering.views import Buffer, Variable, View, row_major
from scanengine.ops.elementwise import FLOAT16, working_dtype

_FEW_RESULTS = 1024
_TERMS_PER_BLOCK = 1 << 13
_MAX_PARTS = 256


class CudaKernel(NamedTuple):
    text: str
    """Its parameter list and body."""
    arguments: Sequence[Atom]
    blocks: Size
    threads: int
    shared_bytes: int = 0
    is_cooperative: bool = False


class Clock(NamedTuple):
    """Tells a kernel its step, although a graph fixes its arguments: `lag` steps after that in `memory`."""

    loop: Loop
    memory: Buffer
    lag: Variable


@contextmanager
def _function(
    out: Writer, work: Kernel | Product, clock: Clock | None = None, own: Sequence[Atom] = ()
) -> Iterator[list[Atom]]:
    """Open a function that has all that `work` needs but `own`. Gives its arguments."""
    sizes, buffers = list(sizes_of(work)), list(buffers_of(work))
    if clock:
        sizes, buffers = [*sizes, clock.lag.size, clock.loop.count], [*buffers, clock.memory]
        own = [*own, clock.loop.counter]
    scalars, buffers = [atom for atom in leaves(sizes) if atom not in own], list(dict.fromkeys(buffers))
    parameters = [f"i64 {out.bind(atom)}" for atom in scalars]
    parameters += [f"{memory_type(buffer.dtype)} *{out.bind(buffer.address, 'p')}" for buffer in buffers]
    with out.braces(f"({', '.join(parameters)})"):
        if clock:
            out.define([clock.loop.count])
            done = f"(*{out.pointer(clock.memory)} + {out.name(clock.lag)})"
            position = f"{out.size(clock.loop.count)} - 1 - {done}" if clock.loop.reverse else done
            out.line(f"const i64 {out.bind(clock.loop.counter)} = {position};")
        yield [*scalars, *(buffer.address for buffer in buffers)]


def cuda_kernel(work: Kernel | Product, clock: Clock | None = None) -> CudaKernel:
    if isinstance(work, Product) and work.result.shape[-2] == 1:  # a tile would be nearly all padding
        work = as_kernel(work)
    if isinstance(work, Kernel):
        work = with_atomic_adds(work).normalised()
    out = Writer()
    with _function(out, work, clock) as arguments:
        blocks, threads = _write_product(out, work) if isinstance(work, Product) else _write_points(out, work)
    return CudaKernel(out.text(), arguments, blocks, threads)


def _write_points(out: Writer, kernel: Kernel) -> tuple[Size, int]:
    threads = max(power_of_two(product(kernel.shape), MAX_THREADS), WARP)
    points = Points(out, kernel, Threads(threads, span_the_grid=True))
    points.write()
    return ceil_divide(kernel.extent(AxisKind.PARALLEL), points.results_per_block), threads


class Partial(NamedTuple):
    """A reduction in two stages: each block folds some terms into `buffers`, and `rest` folds those."""

    kernel: CudaKernel
    buffers: Sequence[Buffer]
    rest: Sequence[Kernel]


def in_two_stages(kernel: Kernel) -> Partial | None:
    """None unless `kernel` has so few results, and may have so many terms, as to leave most of a GPU idle."""
    kernel = kernel.normalised()
    reduced, parallel = kernel.axes(AxisKind.REDUCED), kernel.axes(AxisKind.PARALLEL)
    results, is_small = kernel.extent(AxisKind.PARALLEL), at_most(product(kernel.shape), 8 * _TERMS_PER_BLOCK)
    if not reduced or is_small or not at_most(results, _FEW_RESULTS) or kernel.axes(AxisKind.SERIAL):
        return None
    length, part = kernel.shape[reduced[0]], Variable()
    parts = maximum(
        minimum(ceil_divide(product(kernel.shape), _TERMS_PER_BLOCK), minimum(length, _MAX_PARTS)), 1
    )
    shape = tuple(size if axis in parallel else 1 for axis, size in enumerate(kernel.shape))
    strides = tuple(n if axis in parallel else 0 for axis, n in enumerate(row_major(shape)))
    stores, buffers, rest = list(kernel.stores), [], []
    for at, store in enumerate(kernel.stores):
        if isinstance(store, ReduceStore):
            target, origin = store.access, kernel.origins[0]
            buffers.append(
                Buffer(working_dtype(target.source.dtype), (parts, *shape), "partial results", origin)
            )
            stores[at] = replace(store, access=Access(buffers[-1], part.size * results, strides))
            folded = View(target.source, target.offset, shape, target.strides)
            rest.append(kernels.reduce_rows(buffers[-1].whole(), folded, store.kind, origin))
    cut = Cut.of(length, ceil_divide(length, parts), part.size, parts)
    piece, out = Piece(replace(kernel, stores=tuple(stores)), {reduced[0]: cut}), Writer()
    with _function(out, piece.kernel, own=[part]) as arguments:
        out.line(f"const i64 {out.bind(part)} = blockIdx.x;")
        Points(out, piece.local(), Threads(MAX_THREADS), piece.limits).write()
    return Partial(CudaKernel(out.text(), arguments, parts, MAX_THREADS), buffers, rest)


def _write_product(out: Writer, work: Product) -> tuple[Size, int]:
    *batch, m, n = work.result.shape
    # A step's product has few rows. Small tiles give it enough blocks to fill the device.
    is_small = at_most(m, 128) or at_most(n, 32)
    tile = 16 if is_small else 64
    if work.a.source.dtype == FLOAT16:
        function, threads = f"se_half_product_tile<{tile}>", tile * 2
    else:
        side = 8 if is_small else 16
        function, threads = (
            f"se_product_tile<{memory_type(work.a.source.dtype)}, {side}, {tile // side}>",
            side**2,
        )
    grid = (*batch, ceil_divide(m, tile), ceil_divide(n, tile))
    names = [f"i{axis}" for axis in range(len(grid))]
    out.define([*sizes_of(work), *grid])

    def matrix(view: View) -> str:
        terms = [out.pointer(view.buffer), out.size(view.offset)]
        terms += [
            f"{name}*{out.size(stride)}" for name, stride in zip(names, view.strides[:-2], strict=False)
        ]
        return f"{{{' + '.join(terms)}, {out.size(view.strides[-2])}, {out.size(view.strides[-1])}}}"

    with out.braces(f"for (i64 tile = blockIdx.x; tile < {out.size(product(grid))}; tile += gridDim.x)"):
        unravel(out, "tile", names, grid)
        arguments = [*map(out.size, (m, n, work.a.shape[-1])), *map(matrix, (work.a, work.b, work.result))]
        out.line(f"{function}({', '.join([*arguments, *names[-2:]])});")
    return product(grid), threads
