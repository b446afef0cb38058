"""Sharing the points of a kernel among threads: those of a grid, those of a block, or just one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from scanengine.graph.sizes import Shape, Size, at_most, product
from scanengine.lowering.c_source import KernelBody, Writer, combined, identity, value_type
from scanengine.lowering.kernel import (
    Access,
    Accumulate,
    AxisKind,
    Kernel,
    PrefixStore,
    ReduceStore,
    Store,
    Write,
)

WARP = 32
MAX_THREADS = 256
_BUSY_GRID = 1 << 15
"""So many threads keep a GPU busy."""


class Threads(NamedTuple):
    per_block: int
    span_the_grid: bool = False
    """Whether every block has a share of the points. Otherwise each does all of them."""


def power_of_two(size: Size, most: int) -> int:
    """The least that reaches `size`, up to `most`."""
    return min(1 << max(size - 1, 0).bit_length(), most) if isinstance(size, int) else most


def lanes_for(kernel: Kernel, threads: Threads) -> int:
    """How many threads share the terms of one result."""
    results, terms = kernel.extent(AxisKind.PARALLEL), kernel.extent(AxisKind.REDUCED)
    if at_most(terms, 4) or kernel.axes(AxisKind.SERIAL):
        return 1
    available = _BUSY_GRID if threads.span_the_grid else threads.per_block
    spare = available // power_of_two(results, available) if isinstance(results, int) else 8
    # Adjacent threads should read adjacent memory.
    if kernel.kinds[-1] is AxisKind.REDUCED:
        spare = max(spare, WARP if threads.span_the_grid else 8)
    elif threads.span_the_grid:
        spare = min(spare, threads.per_block // power_of_two(results, 8))
    return min(spare, power_of_two(terms, 2 * threads.per_block) // 2)


def _is_atomic(store: Store) -> bool:
    is_scatter = isinstance(store, Accumulate) and bool(store.access.lookups)
    return is_scatter and store.access.source.dtype.name in ("float32", "float64")


def with_atomic_adds(kernel: Kernel) -> Kernel:
    """A scatter of floats need not visit its indices in order."""
    is_atomic = kernel.stores and all(map(_is_atomic, kernel.stores))
    return replace(kernel, kinds=(AxisKind.PARALLEL,) * len(kernel.shape)) if is_atomic else kernel


def unravel(out: Writer, flat: str, names: Sequence[str], shape: Shape) -> None:
    for at, (name, size) in enumerate(zip(names, shape, strict=True)):
        inner = product(shape[at + 1 :])
        quotient = flat if inner == 1 else f"{flat} / {out.size(inner)}"
        out.line(f"const i64 {name} = {quotient}{f' % {out.size(size)}' if at else ''};")


class Points:
    """Threads take the results in rounds. Those that share a result are its lanes."""

    def __init__(
        self,
        out: Writer,
        kernel: Kernel,
        threads: Threads,
        limits: Mapping[int, Size] | None = None,
        ahead: Sequence[Access] = (),
    ) -> None:
        """Along each axis in `limits`, only so many positions exist. What is `ahead` is prefetched."""
        self._out = out
        self._kernel = kernel
        self._threads = threads
        self._limits = limits or {}
        self._ahead = ahead
        self._body = KernelBody(kernel, out)
        self._parallel = kernel.axes(AxisKind.PARALLEL)
        self._inner = [axis for axis in range(len(kernel.shape)) if axis not in self._parallel]
        self._totals = self._body.totals
        self._lanes = lanes_for(kernel, threads)
        self.results_per_block = threads.per_block // self._lanes
        is_along_terms = kernel.kinds[-1:] == (AxisKind.REDUCED,)
        self._spacing = 1 if is_along_terms or self._lanes == 1 else self.results_per_block
        """From one lane of a result to the next, in threads."""

    def write(self) -> None:
        out, lanes, per_block = self._out, self._lanes, self.results_per_block
        out.define([*self._kernel.sizes(), *self._limits.values(), *(each.offset for each in self._ahead)])
        thread = "threadIdx.x" if self._threads.per_block > 1 else "0"
        place = f"{thread} / {lanes}" if self._spacing == 1 else f"{thread} % {per_block}"
        lane = f"{thread} / {self._spacing} % {lanes}" if lanes > 1 else "0"
        first, step = "0", str(per_block)
        if self._threads.span_the_grid:
            first, step = f"blockIdx.x*{per_block}LL", f"gridDim.x*{per_block}LL"
        with self._over(self._parallel, "round", first, step, unrolled=1) as count:
            out.line(f"const auto result = round + {place};")
            self._name_axes(self._parallel, "result")
            out.line(
                f"const bool exists = {' && '.join([f'result < {count}', *self._inside(self._parallel)])};"
            )
            for name, store in self._totals.items():
                out.line(f"{value_type(store.access.source.dtype)} {name} = {identity(store)};")
            with out.braces("if (exists)"):
                self._accumulate(lane)
            self._finish(lane)

    @contextmanager
    def _over(self, axes: Sequence[int], name: str, first: str, step: str, unrolled: int) -> Iterator[str]:
        count = product(self._kernel.shape[axis] for axis in axes)
        # A lone thread's arrays stay in registers only if its loops are unrolled.
        is_lone = self._threads.per_block == 1 and isinstance(count, int)
        self._out.line("#pragma unroll" if is_lone else f"#pragma unroll {unrolled}")
        kind, end = "u32" if at_most(count, 1 << 30) else "i64", self._out.size(count)
        with self._out.braces(f"for ({kind} {name} = {first}; {name} < {end}; {name} += {step})"):
            yield end

    def _name_axes(self, axes: Sequence[int], flat: str) -> None:
        shape = tuple(self._kernel.shape[axis] for axis in axes)
        unravel(self._out, flat, [f"i{axis}" for axis in axes], shape)

    def _inside(self, axes: Sequence[int]) -> list[str]:
        return [f"i{axis} < {self._out.size(n)}" for axis, n in self._limits.items() if axis in axes]

    def _accumulate(self, lane: str) -> None:
        out, body = self._out, self._body
        unrolled = 4 if len(self._kernel.instructions) <= 8 else 1
        with (
            self._over(self._inner, "term", lane, str(self._lanes), unrolled)
            if self._inner
            else nullcontext()
        ):
            self._name_axes(self._inner, "term")
            for condition in self._inside(self._inner):
                out.line(f"if (!({condition})) continue;")
            for access in self._ahead:
                out.line(f"se_prefetch(&{body.element(access)});")
            body.compute(range(len(self._kernel.shape)))
            for name, store in self._totals.items():
                out.line(combined(store, name, f"v{store.instruction}"))
                if isinstance(store, PrefixStore):
                    body.write(store, name)
            for each in self._kernel.stores:
                if _is_atomic(each) and self._threads.per_block > 1:
                    exists = body.exists(each.access) or "true"
                    out.line(f"if ({exists}) atomicAdd(&{body.element(each.access)}, v{each.instruction});")
                elif isinstance(each, Write | Accumulate):
                    body.write(each)

    def _finish(self, lane: str) -> None:
        reductions = {name: store for name, store in self._totals.items() if isinstance(store, ReduceStore)}
        for name, store in reductions.items():
            if self._lanes > 1:
                kind = value_type(store.access.source.dtype)
                fold = f"[]({kind} &total, {kind} term) {{ {combined(store, 'total', 'term')} }}"
                self._out.line(f"se_combine<{self._lanes}, {self._spacing}>({name}, {fold});")
        if reductions:
            with self._out.braces(f"if (exists && {lane} == 0)"):
                for name, store in reductions.items():
                    self._body.write(store, name)
