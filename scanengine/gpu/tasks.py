"""One thread's share of a kernel, and its loop IR."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from scanengine.gpu.allreduce import MeshAllreduce, ThreadPartials
from scanengine.gpu.mesh import ravel
from scanengine.graph.dtypes import FLOAT32, FLOAT64, INDEX
from scanengine.graph.sizes import Atom, Size, bounds, less, product
from scanengine.loopir import ir
from scanengine.loopir.builder import Builder, cast
from scanengine.loopir.points import Points
from scanengine.loopir.reductions import combined, identity, kind_of, total_dtype
from scanengine.lowering.kernel import Accumulate, AxisKind, Kernel, PrefixStore, ReduceStore, Store

_LIGHT_INSTRUCTIONS, _LIGHT_UNROLL = 8, 4
"""A rolled loop that does so little is unrolled so many times, to have several loads in flight."""


class Mask(NamedTuple):
    """Slot ``s`` of an axis exists if ``first + s * step < length``."""

    first: Size
    step: int
    length: Size


class Storing(NamedTuple):
    """How one of a task's stores is made."""

    condition: Size = 1
    """Of the threads that have one value for one element, it picks those that must store it."""
    across_blocks: tuple[int, ...] = ()
    """For a reduction, the dimensions along which other blocks have some of the terms."""
    is_atomic: bool = False


@dataclass(frozen=True, eq=False)
class ThreadTask(Kernel):
    """Its shape counts slots, and its offsets hold the thread's place in the mesh."""

    storing: tuple[Storing, ...] = ()
    masks: Mapping[int, Mask] = field(default_factory=dict)
    """By axis, where some slots of some threads may not exist."""
    guard: Size = 1
    """Whether this thread has anything to do, other than to take part in an allreduce."""
    reduced: tuple[int, ...] = ()
    """The dimensions of the mesh along which threads share the terms of a result."""
    unrolled: frozenset[int] = frozenset()
    variable: Atom | None = None
    """The one of the program's that takes the value of the first instruction."""


def with_atomic_adds(kernel: Kernel) -> Kernel | None:
    """A scatter that adds floats need not visit its indices in order."""
    is_scatter = AxisKind.SERIAL in kernel.kinds and all(
        isinstance(store, Accumulate) and store.access.source.dtype in (FLOAT32, FLOAT64)
        for store in kernel.stores
    )
    return replace(kernel, kinds=(AxisKind.PARALLEL,) * len(kernel.shape)) if is_scatter else None


def lower_task(out: Builder, task: ThreadTask, allreduce: MeshAllreduce) -> None:
    _ThreadNest(out, task).emit(allreduce)


class _ThreadNest:
    def __init__(self, out: Builder, task: ThreadTask) -> None:
        self.out, self.task = out, task
        self.points = Points(task, out)
        self.point: dict[int, Size] = {}
        self.parallel = task.axes(AxisKind.PARALLEL)
        self.stores = list(zip(task.stores, task.storing, strict=True))

    def emit(self, allreduce: MeshAllreduce) -> None:
        """The results of unrolled axes go through an allreduce together, and so share its barrier."""
        out, task = self.out, self.task
        together = [axis for axis in self.parallel if axis in task.unrolled]
        count = product(task.shape[axis] for axis in together)
        assert isinstance(count, int)
        reductions = {_key(*each): each for each in self.stores if isinstance(each[0], ReduceStore)}
        with self._over([axis for axis in self.parallel if axis not in together]):
            totals = {
                _key(store, how): ThreadPartials(
                    out.alloc(total_dtype(store), count, "totals"), store, how.across_blocks
                )
                for store, how in reductions.values()
            }
            with self._over(together):
                for key, total in self._accumulate().items():
                    if key in totals:
                        out.emit(ir.Store(totals[key].array, self._place(together), total))
            if not totals:
                return
            allreduce.emit(out, list(totals.values()), task.reduced)
            with self._over(together), out.only_if(self._exists(self.parallel)):
                for store, how in self.stores:
                    if isinstance(store, ReduceStore):
                        with out.only_if(how.condition):
                            result = ir.Load(totals[_key(store, how)].array, self._place(together))
                            self.points.store(store, self.point, result)

    def _accumulate(self) -> dict[object, ir.Var]:
        """Visit this thread's points that share a result. Gives what they add up to."""
        out, task = self.out, self.task
        inner = [axis for axis in range(len(task.shape)) if axis not in self.parallel]
        folded = {_key(x, how): x for x, how in self.stores if isinstance(x, ReduceStore | PrefixStore)}
        totals = {key: out.let(identity(store, total_dtype(store))) for key, store in folded.items()}
        with (
            out.only_if(task.guard * self._exists(self.parallel)),
            self._over(inner),
            out.only_if(self._exists(inner)),
        ):
            self.points.compute(self.point)
            for key, fold in folded.items():
                term = self.points.values[fold.instruction]
                out.emit(ir.Set(totals[key], combined(fold, totals[key], term)))
            for store, how in self.stores:
                if not isinstance(store, ReduceStore):
                    self._store(
                        store, how, totals[_key(store, how)] if isinstance(store, PrefixStore) else None
                    )
            if task.variable:
                out.emit(ir.Set(task.variable, cast(self.points.values[0], INDEX)))
        return totals

    def _store(self, store: Store, how: Storing, value: ir.Expr | None) -> None:
        with self.out.only_if(how.condition):
            if how.is_atomic:
                self.points.add_atomically(store, self.point)
            else:
                self.points.store(store, self.point, value)

    @contextmanager
    def _over(self, axes: Sequence[int]) -> Iterator[None]:
        task = self.task
        with ExitStack() as loops:
            for axis in axes:
                length = task.shape[axis]
                is_light = (
                    axis == axes[-1]
                    and axis not in self.parallel
                    and len(task.instructions) <= _LIGHT_INSTRUCTIONS
                )
                unroll = length if axis in task.unrolled else _LIGHT_UNROLL if is_light else 1
                assert isinstance(unroll, int)
                loop = self.out.loop(0, length, unroll=max(unroll, 1), most=max(bounds(length)[1] - 1, 0))
                self.point[axis] = 0 if length == 1 else loops.enter_context(loop)
            yield

    def _exists(self, axes: Sequence[int]) -> Size:
        masks = ((self.task.masks[axis], self.point[axis]) for axis in axes if axis in self.task.masks)
        return product(less(mask.first + slot * mask.step, mask.length) for mask, slot in masks)

    def _place(self, axes: Sequence[int]) -> Size:
        return ravel((self.point[axis], self.task.shape[axis]) for axis in axes)[0]


def _key(store: Store, how: Storing) -> object:
    """Stores of one result to several kinds of memory share a total."""
    return store.instruction, kind_of(store), total_dtype(store), how.across_blocks
