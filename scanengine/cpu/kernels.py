"""A kernel as C loops. The innermost one is marked for the compiler to vectorise."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from scanengine.cpu.sharing import ROUND, can_divide
from scanengine.graph.sizes import at_most
from scanengine.lowering.c_source import KernelBody, Writer, combined, identity, value_type
from scanengine.lowering.kernel import AxisKind, Kernel, Store

_BLOCK = 1024
"""The most terms that are summed in float32. Longer sums are added up from such blocks in float64."""
_TILE = 256
_FEW = 7
"""An axis this short is divided only if there is no longer one."""
_CLAUSES = {"sum": "+", "prod": "*", "max": "max", "min": "min"}


def write_kernel(out: Writer, kernel: Kernel, vector_bytes: int, board: int | None = None) -> None:
    """With a `board`, do only the share that the C variables ``part`` and ``parts`` name.

    It is the first of `board_size` registers, where the parts of one total meet.
    """
    kernel = kernel.normalised()
    with out.braces():
        out.define(kernel.sizes())
        # Loads are moved out of loops, which is safe only if the loops run.
        unsure = [
            n for n, kind in zip(kernel.shape, kernel.kinds, strict=True) if kind is not AxisKind.REDUCED
        ]
        tests = [f"{out.size(n)} > 0" for n in unsure if not at_most(1, n)]
        with out.braces(f"if ({' && '.join(tests)})") if tests else ExitStack():
            _Loops(out, kernel, vector_bytes, board).write()


def board_size(kernel: Kernel, parts: int) -> int:
    """A count of the parts that have finished, and each one's totals."""
    return 1 + parts * len(kernel.stores) if kernel.extent(AxisKind.PARALLEL) == 1 else 0


class _Loops:
    def __init__(self, out: Writer, kernel: Kernel, vector_bytes: int, board: int | None) -> None:
        self.lanes = vector_bytes // min(access.source.dtype.itemsize for access in kernel.accesses())
        self.out = out
        self.kernel = kernel
        self.body = KernelBody(kernel, out)
        self.open: list[int] = []
        self.ranges = {axis: ("0", out.size(size)) for axis, size in enumerate(kernel.shape)}
        self.parallel = kernel.axes(AxisKind.PARALLEL)
        self.totals = self.body.totals
        self.board = None if self.parallel or not can_divide(kernel) else board
        if board is not None and can_divide(kernel):
            long = [axis for axis in self.parallel or self.ranges if not at_most(kernel.shape[axis], _FEW)]
            self._divide_one_of(long[:2] or self.parallel[:1] or [0])

    def _divide_one_of(self, axes: Sequence[int]) -> None:
        """The first, unless a single index of it may be more than a round, and it has too few of them."""
        first, *others = axes
        if not others or at_most(self.kernel.work, ROUND * self.kernel.shape[first]):
            self._divide(first, "part", "parts")
            return
        few, more = (self.ranges[axis][1] for axis in axes)
        self.out.line(f"const int across = parts > {few} && ({more}) / 16 > {few};")
        self._divide(first, "(across ? 0 : part)", "(across ? 1 : parts)")
        self._divide(others[0], "(across ? part : 0)", "(across ? parts : 1)")

    def _divide(self, axis: int, part: str, parts: str) -> None:
        size, unit = self.ranges[axis][1], 16 if axis == len(self.ranges) - 1 else 1
        units, low, high = f"(({size} + {unit - 1}) / {unit})", f"low{axis}", f"high{axis}"
        self.out.line(f"const i64 {low} = {units}*{part}/{parts}*{unit};")
        self.out.line(f"const i64 {high} = se_min({units}*({part} + 1)/{parts}*{unit}, {size});")
        self.ranges[axis] = (low, high)

    @contextmanager
    def over(self, axes: Sequence[int], pragma: str | None = None) -> Iterator[None]:
        """Open a loop for each axis, after computing all that it does not change. `pragma` marks the last."""
        with ExitStack() as loops:
            for axis in axes:
                self.body.compute(self.open)
                if pragma is not None and axis == axes[-1]:
                    self.out.line(f"#pragma omp simd {pragma}".rstrip())
                low, high = self.ranges[axis]
                loops.enter_context(
                    self.out.braces(f"for (i64 i{axis} = {low}; i{axis} < {high}; i{axis}++)")
                )
                self.open.append(axis)
            self.body.compute(self.open)
            yield
        del self.open[len(self.open) - len(axes) :]

    def write(self) -> None:
        last_is_parallel = self.kernel.kinds[-1:] == (AxisKind.PARALLEL,)
        if last_is_parallel and self._can_overlap():
            self._overlapping_vectors()
        elif not self.totals:
            with self.over(list(self.ranges), "" if last_is_parallel else None):
                self._plain_stores()
        elif any(store.mode == "running" for store in self.totals.values()):
            self._running_sum()
        elif last_is_parallel and self.kernel.axes(AxisKind.REDUCED):
            self._reduce_down_columns()
        else:
            self._reduce_along_rows()

    def _can_overlap(self) -> bool:
        size, is_whole = self.kernel.shape[-1], self.ranges[len(self.ranges) - 1][0] == "0"
        is_repeatable = all(store.mode == "set" and not store.access.lookups for store in self.kernel.stores)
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
        with self.over(outer), self.out.braces(f"for (i64 block = 0; block < {size}; block += {lanes})"):
            self.out.line(f"const i64 first = se_min(block, {size} - {lanes});")
            self.out.line("#pragma omp simd")
            with self.out.braces(f"for (i64 lane = 0; lane < {lanes}; lane++)"):
                self.out.line(f"const i64 i{inner} = first + lane;")
                self.body.compute(self.ranges)
                self._plain_stores()

    def _plain_stores(self) -> None:
        for store in self.kernel.stores:
            if store.mode in ("set", "add"):
                self.body.write(store)

    def _running_sum(self) -> None:
        [(name, store)] = self.totals.items()
        with self.over(self.parallel):
            self.out.line(f"{_type_of(store)} {name} = {identity(store)};")
            with self.over(self.kernel.axes(AxisKind.SERIAL)):
                self.out.line(combined(store, name, f"v{store.instruction}"))
                self.body.write(store, name)

    def _is_long_sum(self, store: Store) -> bool:
        terms = self.kernel.extent(AxisKind.REDUCED)
        return store.mode == "sum" and _type_of(store) == "f32" and not at_most(terms, _BLOCK)

    def _reduce_along_rows(self) -> None:
        """The vector runs along the terms, and its lanes are combined at the end."""
        out, reduced = self.out, self.kernel.axes(AxisKind.REDUCED)
        long_sums = [name for name, store in self.totals.items() if self._is_long_sum(store)]
        # A comparison drops NaN, so a second total remembers it.
        extrema = [n for n, s in self.totals.items() if s.mode in ("max", "min") and _type_of(s)[0] == "f"]
        clauses = [f"reduction({_clause(store)}:{name})" for name, store in self.totals.items()]
        clauses += [f"reduction(+:{name}_nan)" for name in extrema]
        with self.over(self.parallel):
            for name, store in self.totals.items():
                extra = f", {name}_nan = 0" if name in extrema else ""
                out.line(f"{_type_of(store).replace('bool', 'i32')} {name} = {identity(store)}{extra};")
                if name in long_sums:
                    out.line(f"f64 {name}_long = 0;")
            with self.over(reduced[:-1]), self._blocks(reduced[-1], _BLOCK) if long_sums else ExitStack():
                with self.over(reduced[-1:], " ".join(clauses)):
                    self._plain_stores()
                    for name, store in self.totals.items():
                        self._accumulate(name, store, is_extremum=name in extrema)
                for name in long_sums:
                    out.line(f"{name}_long += {name}, {name} = 0;")
            for name in long_sums:
                out.line(f"{name} = {name}_long;")
            for name in extrema:
                out.line(f"if ({name}_nan != 0) {name} = SE_NAN;")
            with ExitStack() if self.board is None else self._as_last_part():
                for name, store in self.totals.items():
                    self.body.write(store, name)

    @contextmanager
    def _as_last_part(self) -> Iterator[None]:
        """Post this part's totals. The part that finishes last combines them all, always in one order."""
        out, count = self.out, len(self.totals)
        out.line(f"i64 *board = (i64 *)r + {self.board};")
        for at, name in enumerate(self.totals, 1):
            out.line(f"memcpy(board + {at} + {count}*part, &{name}, sizeof {name});")
        with out.braces("if (__atomic_add_fetch(board, 1, __ATOMIC_ACQ_REL) == parts)"):
            out.line("board[0] = 0;")
            for at, (name, store) in enumerate(self.totals.items(), 1):
                out.line(f"{name} = {identity(store)};")
                with out.braces("for (int each = 0; each < parts; each++)"):
                    out.line(f"__typeof__({name}) posted;")
                    out.line(f"memcpy(&posted, board + {at} + {count}*each, sizeof posted);")
                    out.line(combined(store, name, "posted"))
            yield

    def _accumulate(self, name: str, store: Store, *, is_extremum: bool) -> None:
        term = f"v{store.instruction}"
        if is_extremum:
            self.out.line(f"{name} = {term} {'>' if store.mode == 'max' else '<'} {name} ? {term} : {name};")
            self.out.line(f"{name}_nan += {term} != {term} ? ({_type_of(store)})1 : 0;")
        else:
            self.out.line(combined(store, name, term))

    @contextmanager
    def _blocks(self, axis: int, size: int) -> Iterator[None]:
        low, high = self.ranges[axis]
        with self.out.braces(f"for (i64 block = {low}; block < {high}; block += {size})"):
            self.out.line(f"const i64 block_end = se_min(block + {size}, {high});")
            self.ranges[axis] = ("block", "block_end")
            yield

    def _reduce_down_columns(self) -> None:
        """The vector runs across the results, a tile of which is kept in an array."""
        out, (*outer, inner) = self.out, self.parallel
        size = self.kernel.shape[inner]
        is_one_tile = isinstance(size, int) and size <= _TILE
        with self.over(outer), ExitStack() if is_one_tile else self._blocks(inner, _TILE):
            lane = f"i{inner}" if is_one_tile else f"i{inner} - block"
            loop = "for (i64 i{0} = {1}; i{0} < {2}; i{0}++)".format(inner, *self.ranges[inner])
            for name, store in self.totals.items():
                kind = "f64" if self._is_long_sum(store) else _type_of(store)
                out.line(f"{kind} {name}[{size if is_one_tile else _TILE}];")
                out.line("#pragma omp simd")
                out.line(f"{loop} {name}[{lane}] = {identity(store)};")
            with self.over([*self.kernel.axes(AxisKind.REDUCED), inner], ""):
                self._plain_stores()
                for name, store in self.totals.items():
                    out.line(combined(store, f"{name}[{lane}]", f"v{store.instruction}"))
            out.line("#pragma omp simd")
            with out.braces(loop):
                for name, store in self.totals.items():
                    self.body.write(store, f"{name}[{lane}]")


def _type_of(store: Store) -> str:
    return value_type(store.access.source.dtype)


def _clause(store: Store) -> str:
    return "|" if store.mode == "sum" and _type_of(store) == "bool" else _CLAUSES[store.mode]
