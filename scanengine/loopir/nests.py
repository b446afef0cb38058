"""A kernel as a loop nest, whose innermost loop is a vector."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from scanengine.graph.dtypes import INDEX
from scanengine.graph.node import DType
from scanengine.graph.sizes import Size, at_most, ceil_divide, floor_divide, less, minimum, product, select
from scanengine.loopir import ir
from scanengine.loopir.builder import Builder, call, cast, number
from scanengine.loopir.partition import KERNEL_GRAIN, Target, is_split, work_and_grain
from scanengine.loopir.points import Points
from scanengine.loopir.reductions import FLOAT32_TERMS, combined, identity, kind_of, sum_dtype, total_dtype
from scanengine.lowering.kernel import (
    Accumulate,
    Apply,
    AxisKind,
    Kernel,
    PrefixStore,
    ReduceStore,
    Store,
    Write,
)
from scanengine.lowering.views import Buffer

_FLOAT64 = np.dtype("float64")
_TILE = 256
_FEW = 7
"""An axis this short is split only if there is no longer one."""


def lower_kernel(out: Builder, kernel: Kernel, target: Target, *, may_split: bool) -> None:
    kernel = kernel.normalised()
    # Loads are moved out of loops, which is safe only if the loops run.
    runs = (
        less(0, n) for n, kind in zip(kernel.shape, kernel.kinds, strict=True) if kind is not AxisKind.REDUCED
    )
    with out.only_if(product(runs)):
        nest = _Nest(out, kernel, target)
        if not (may_split and is_split(kernel, target)):
            nest.emit()
        elif nest.parallel:
            with out.parallel(*work_and_grain(kernel)) as (part, parts):
                nest.split(part, parts)
                nest.emit()
        else:
            nest.emit_by_partials(target.max_parts)


class _Nest:
    def __init__(self, out: Builder, kernel: Kernel, target: Target) -> None:
        self.out, self.kernel = out, kernel
        self.lanes = target.vector_bytes // min(access.source.dtype.itemsize for access in kernel.accesses())
        self.points = Points(kernel, out)
        self.point: dict[int, Size] = {}
        self.ranges: dict[int, tuple[Size, Size]] = {axis: (0, n) for axis, n in enumerate(kernel.shape)}
        self.parallel, self.reduced = kernel.axes(AxisKind.PARALLEL), kernel.axes(AxisKind.REDUCED)
        self.unreduced = [axis for axis in self.ranges if axis not in self.reduced]
        self.totals = [store for store in kernel.stores if isinstance(store, ReduceStore | PrefixStore)]

    def emit(self) -> None:
        last_is_parallel = self.kernel.kinds[-1:] == (AxisKind.PARALLEL,)
        if self._only_looks_up():
            with self._over(list(self.ranges)):
                self._plain_stores()
        elif last_is_parallel and self._can_overlap():
            self._overlapping_vectors()
        elif not self.totals:
            with self._over(list(self.ranges), is_vector=last_is_parallel):
                self._plain_stores()
        elif any(isinstance(store, PrefixStore) for store in self.totals):
            self._prefix_sum()
        elif last_is_parallel and self.reduced:
            self._reduce_across_lanes()
        else:
            with self._over(self.unreduced):
                self._store_totals(self._reduced_along_lanes())

    # Threads.

    def split(self, part: Size, parts: Size) -> None:
        """Along the first long axis, unless one index of it may be too much work, and it has too few."""
        shape = self.kernel.shape
        long = [axis for axis in self.parallel or self.ranges if not at_most(shape[axis], _FEW)]
        first, *others = long[:2] or self.parallel[:1] or [0]
        if not others or at_most(self.kernel.work, KERNEL_GRAIN.most * shape[first]):
            self._split_axis(first, part, parts)
            return
        across = less(shape[first], minimum(parts, floor_divide(shape[others[0]], 16)))
        self._split_axis(first, select(across, 0, part), select(across, 1, parts))
        self._split_axis(others[0], select(across, part, 0), select(across, parts, 1))

    def _split_axis(self, axis: int, part: Size, parts: Size) -> None:
        size, unit = self.kernel.shape[axis], 16 if axis == len(self.ranges) - 1 else 1
        low, high = (floor_divide(ceil_divide(size, unit) * each, parts) * unit for each in (part, part + 1))
        self.ranges[axis] = (self.out.index(low), self.out.index(minimum(high, size)))

    def emit_by_partials(self, max_parts: int) -> None:
        """Each part of a sum over a whole array leaves a partial result. They are combined in one order."""
        out = self.out
        count = out.alloc(INDEX, 1, "parts")
        partials = [out.alloc(total_dtype(store), max_parts, "partials") for store in self.totals]
        with out.parallel(*work_and_grain(self.kernel)) as (part, parts):
            self.split(part, parts)
            for partial, total in zip(partials, self._reduced_along_lanes(), strict=True):
                out.emit(ir.Store(partial, part, total))
            with out.only_if(less(part, 1)):
                out.emit(ir.Store(count, 0, ir.Index(parts)))
        totals = [out.let(identity(store, self._sum_dtype(store))) for store in self.totals]
        with out.loop(0, out.let(ir.Load(count, 0)).size) as part:
            for store, partial, total in zip(self.totals, partials, totals, strict=True):
                out.emit(ir.Set(total, combined(store, total, out.let(ir.Load(partial, part)))))
        self._store_totals(totals)

    # Loops.

    @contextmanager
    def _over(
        self, axes: Sequence[int], *, is_vector: bool = False, reductions: tuple[ir.Reduction, ...] = ()
    ) -> Iterator[None]:
        """Open a loop for each axis, after computing what it does not change. The last may be a vector."""
        with ExitStack() as loops:
            for axis in axes:
                self.points.compute(self.point)
                is_last = is_vector and axis == axes[-1]
                loop = self.out.loop(*self.ranges[axis], is_vector=is_last, reductions=reductions * is_last)
                self.point[axis] = loops.enter_context(loop)
            self.points.compute(self.point)
            yield
        for axis in axes:
            del self.point[axis]

    @contextmanager
    def _in_blocks(self, axis: int, size: int) -> Iterator[None]:
        low, high = self.ranges[axis]
        with self.out.loop(0, ceil_divide(high - low, size)) as block:
            first = low + block * size
            self.ranges[axis] = (first, self.out.index(minimum(first + size, high)))
            yield

    def _plain_stores(self) -> None:
        for store in self.kernel.stores:
            if isinstance(store, Write | Accumulate):
                self.points.store(store, self.point)

    def _store_totals(self, totals: Sequence[ir.Expr]) -> None:
        for store, total in zip(self.totals, totals, strict=True):
            self.points.store(store, self.point, total)

    def _only_looks_up(self) -> bool:
        """Whether it just moves elements that each have an index. A vector would only be taken apart."""
        kernel, varying = self.kernel, self.kernel.dependences()
        indices = [lookup.instruction for access in kernel.accesses() for lookup in access.lookups]
        computes = any(isinstance(each, Apply) for each in kernel.instructions) or bool(self.totals)
        return not computes and any(len(kernel.shape) - 1 in varying[index] for index in indices)

    def _can_overlap(self) -> bool:
        size, is_whole = self.kernel.shape[-1], self.ranges[len(self.ranges) - 1][0] == 0
        is_repeatable = all(
            isinstance(store, Write) and not store.access.lookups for store in self.kernel.stores
        )
        return (
            is_whole
            and is_repeatable
            and isinstance(size, int)
            and size > self.lanes
            and size % self.lanes > 0
        )

    def _overlapping_vectors(self) -> None:
        """End a row with a whole vector that repeats a few elements, and not with scalar code."""
        *outer, inner = self.ranges
        size, lanes = self.kernel.shape[inner], self.lanes
        with self._over(outer), self.out.loop(0, ceil_divide(size, lanes)) as block:
            first = self.out.index(minimum(block * lanes, size - lanes))
            with self.out.loop(0, lanes, is_vector=True) as lane:
                self.point[inner] = first + lane
                self.points.compute(self.point)
                self._plain_stores()

    # Reductions.

    def _prefix_sum(self) -> None:
        [store] = self.totals
        with self._over(self.parallel):
            total = self.out.let(identity(store, total_dtype(store)))
            with self._over(self.kernel.axes(AxisKind.SERIAL)):
                self.out.emit(ir.Set(total, combined(store, total, self.points.values[store.instruction])))
                self._store_totals([total])

    def _sum_dtype(self, store: Store) -> DType:
        return sum_dtype(store, self.kernel.extent(AxisKind.REDUCED))

    def _reduced_along_lanes(self) -> list[ir.Var]:
        """The vector runs along the terms, and its lanes are combined at the end."""
        out = self.out
        totals = {out.let(identity(store, total_dtype(store))): store for store in self.totals}
        wide = {
            x: out.let(number(0, _FLOAT64))
            for x, store in totals.items()
            if self._sum_dtype(store) != x.dtype
        }
        # A comparison drops NaN, so a second total remembers it.
        extrema = [
            x for x, store in totals.items() if kind_of(store) in ("max", "min") and x.dtype.kind == "f"
        ]
        nans = {x: out.let(number(0, x.dtype)) for x in extrema}
        reductions = [ir.Reduction(kind_of(store), x) for x, store in totals.items()]
        reductions += [ir.Reduction("sum", count) for count in nans.values()]
        with (
            self._over(self.reduced[:-1]),
            self._in_blocks(self.reduced[-1], FLOAT32_TERMS) if wide else ExitStack(),
        ):
            with self._over(self.reduced[-1:], is_vector=True, reductions=tuple(reductions)):
                self._plain_stores()
                for total, store in totals.items():
                    self._accumulate(store, total, nans.get(total))
            for block, total in wide.items():
                out.emit(ir.Set(total, call("add", total, cast(block, _FLOAT64))))
                out.emit(ir.Set(block, number(0, block.dtype)))
        for block, total in wide.items():
            out.emit(ir.Set(block, cast(total, block.dtype)))
        for total, count in nans.items():
            has_nan = call("not_equal", count, number(0, count.dtype))
            out.emit(ir.Set(total, call("where", has_nan, number(np.nan, total.dtype), total)))
        return list(totals)

    def _accumulate(self, store: Store, total: ir.Var, nans: ir.Var | None) -> None:
        term = self.points.values[store.instruction]
        if nans is None:
            self.out.emit(ir.Set(total, combined(store, total, term)))
            return
        is_better = call("less", *((total, term) if kind_of(store) == "max" else (term, total)))
        self.out.emit(ir.Set(total, call("where", is_better, term, total)))
        one_if_nan = call(
            "where", call("not_equal", term, term), number(1, term.dtype), number(0, term.dtype)
        )
        self.out.emit(ir.Set(nans, call("add", nans, one_if_nan)))

    def _reduce_across_lanes(self) -> None:
        """The vector runs across the results, a tile of which is kept in an array."""
        out, (*outer, inner) = self.out, self.unreduced
        size = self.kernel.shape[inner]
        width = size if isinstance(size, int) and size <= _TILE else None
        with self._over(outer), ExitStack() if width else self._in_blocks(inner, _TILE):
            first = 0 if width else self.ranges[inner][0]
            tiles: list[Buffer] = [
                out.alloc(self._sum_dtype(store), width or _TILE, "totals") for store in self.totals
            ]
            with out.loop(*self.ranges[inner], is_vector=True) as at:
                for store, tile in zip(self.totals, tiles, strict=True):
                    out.emit(ir.Store(tile, at - first, identity(store, tile.dtype)))
            with self._over([*self.reduced, inner], is_vector=True):
                self._plain_stores()
                for store, tile in zip(self.totals, tiles, strict=True):
                    old, term = (
                        ir.Load(tile, self.point[inner] - first),
                        self.points.values[store.instruction],
                    )
                    total = old if kind_of(store) == "sum" else out.let(old)
                    out.emit(ir.Store(tile, old.index, combined(store, total, term)))
            with self._over([inner], is_vector=True):
                self._store_totals([ir.Load(tile, self.point[inner] - first) for tile in tiles])
