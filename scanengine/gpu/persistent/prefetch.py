"""Loading into registers ahead of use: invariants before a loop, and the rows of sequences some steps early.

A loop goes in chunks of a few steps, which are unrolled. Each sequence has registers for two chunks. A chunk
copies the second half to the first, and asks for the next chunk's rows in the second, so a load has a whole
chunk in which to arrive.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

from scanengine.gpu.mesh import floor_power, power_of_two
from scanengine.gpu.persistent.step_kernels import StepKernel, kernels_in
from scanengine.gpu.tasks import Mask, Storing, ThreadTask
from scanengine.graph.sizes import Atom, Size, bounds, leaves
from scanengine.loopir import ir
from scanengine.lowering.kernel import Access, AxisKind, Load, Write
from scanengine.lowering.program import Fail, Loop, flattened
from scanengine.lowering.views import Buffer, Source, row_major

_INVARIANT_WORDS = 48
_STEP_WORDS, _CHUNK_WORDS = 40, 64
"""The registers for the rows of a step, and of a chunk of several. As many again are in flight."""
_CHUNK_WORK = 600
"""Work that lasts about as long as a load."""
_MOST_STEPS = 16


@dataclass
class Pipeline:
    invariants: list[ThreadTask] = field(default_factory=list)
    sequences: list[ThreadTask] = field(default_factory=list)
    """Each copies a step's row to the registers at `place`."""
    steps: int = 1
    """Of a chunk."""
    place: ir.Var = field(default_factory=lambda: ir.Var(most=2 * _MOST_STEPS - 1))


def registers_of(task: ThreadTask) -> Buffer:
    """Those that an invariant or a sequence fills."""
    return task.buffers()[-1]


def pipeline_for(
    loop: Loop,
    work: dict[StepKernel, ThreadTask | ir.Call],
    on_chip: set[Source],
    varying: set[Atom],
    is_long: bool,
    share: float,
) -> Pipeline:
    """Changes the tasks of `loop` in `work`. `varying` are the variables that the kernel assigns.

    A step that `is_long` gives a load enough time by itself. `share` scales the registers to be taken.
    """
    inside, pipeline = list(flattened(loop.body)), Pipeline()
    tasks = {x: task for x in kernels_in(loop.body) if isinstance(task := work.get(x), ThreadTask)}
    changing, stored = on_chip | _stored_by(tasks.values()), _stored_by(work.values())
    varying = varying.union(each.counter for each in inside if isinstance(each, Loop))
    # A branch or a guard may be all that keeps a load within bounds.
    certain = {kernel: task for kernel, task in tasks.items() if kernel in loop.body}
    loads = {x: dict(_loads(task, changing, stored, varying, loop)) for x, task in certain.items()}
    candidates = [load for each in loads.values() for load in each.values()]
    may_fail = any(isinstance(each, Fail) for each in inside)
    invariants = [x for x in candidates if not x.moves(loop) and (x.is_constant or not may_fail)]
    is_regular = not (may_fail or loop.stop != 0 or any(isinstance(each, Loop) for each in inside))
    rows = _fitting([x for x in candidates if x.moves(loop) and is_regular], int(share * _STEP_WORDS))

    staged: dict[_Load, Access] = {}
    for load in _fitting(invariants, int(share * _INVARIANT_WORDS)):
        staged[load] = load.within(load.room(1), 0)
        pipeline.invariants.append(load.copying_to(staged[load]))
    if rows and not is_long:
        step_work = sum(n if isinstance(n := task.work, int) else _CHUNK_WORK for task in tasks.values())
        most = min(
            share * _CHUNK_WORDS // sum(load.words for load in rows), _MOST_STEPS, bounds(loop.count)[1] / 2
        )
        pipeline.steps = min(power_of_two(_CHUNK_WORK // step_work, _MOST_STEPS), floor_power(int(most)))
    for load in rows:
        staged[load] = load.within(load.room(2 * pipeline.steps), pipeline.place.size)
        pipeline.sequences.append(load.copying_to(staged[load]))
    for kernel, task in certain.items():
        work[kernel] = _reading({at: staged[x] for at, x in loads[kernel].items() if x in staged}, task)
    return pipeline


def _stored_by(work: Iterable[ThreadTask | ir.Call]) -> set[Source]:
    return {store.access.source for task in work if isinstance(task, ThreadTask) for store in task.stores}


def _reading(staged: Mapping[int, Access], task: ThreadTask) -> ThreadTask:
    """`task`, with the loads at some positions from registers."""
    instructions = list(task.instructions)
    for at, access in staged.items():
        original = instructions[at]
        assert isinstance(original, Load)
        strides = iter(access.strides)
        spread = tuple(0 if stride == 0 else next(strides) for stride in original.access.strides)
        instructions[at] = Load(replace(access, strides=spread))
    return replace(task, instructions=tuple(instructions))


class _Load(NamedTuple):
    """What a task loads, on only the axes along which that changes. Tasks that load alike share one."""

    access: Access
    shape: tuple[int, ...]
    masks: tuple[tuple[int, Mask], ...]
    guard: Size

    @property
    def words(self) -> int:
        return math.prod(self.shape) * -(-self.access.source.dtype.itemsize // 4)

    @property
    def is_constant(self) -> bool:
        """Whether all its sizes were known when the program was checked."""
        return isinstance(self.access.source, Buffer) and isinstance(self.access.source.count, int)

    def moves(self, loop: Loop) -> bool:
        return loop.counter in leaves([self.access.offset])

    def room(self, rows: int) -> Buffer:
        like = self.access.source
        assert isinstance(like, Buffer)
        return Buffer(like.dtype, (rows, *self.shape), like.name, like.origin)

    def within(self, room: Buffer, row: Size) -> Access:
        return Access(room, row * math.prod(self.shape), row_major(self.shape))

    def copying_to(self, target: Access) -> ThreadTask:
        axes = range(len(self.shape))
        copy = (self.shape, (AxisKind.PARALLEL,) * len(axes), (Load(self.access),), (Write(0, target),), ())
        return ThreadTask(*copy, (Storing(),), dict(self.masks), self.guard, unrolled=frozenset(axes))


def _loads(
    task: ThreadTask, changing: set[Source], stored: set[Source], varying: set[Atom], loop: Loop
) -> Iterator[tuple[int, _Load]]:
    """Those that could be in registers, by position among the instructions.

    The loop writes the buffers that are `changing`, and the whole kernel those `stored`. Idle threads may as
    well load from any other, which saves a branch.
    """
    for at, each in enumerate(task.instructions):
        if not isinstance(each, Load) or not isinstance((access := each.access).source, Buffer):
            continue
        axes = [axis for axis, stride in enumerate(access.strides) if stride != 0]
        shape = tuple(
            n for axis in axes if isinstance(n := task.shape[axis], int) and n and axis in task.unrolled
        )
        masks = tuple((place, task.masks[axis]) for place, axis in enumerate(axes) if axis in task.masks)
        steady = leaves([*access.strides, *(size for _, mask in masks for size in mask)])
        is_steady = varying.isdisjoint([*steady, *leaves([access.offset])]) and loop.counter not in steady
        if is_steady and len(shape) == len(axes) and not access.lookups and access.source not in changing:
            own = replace(access, strides=tuple(access.strides[axis] for axis in axes))
            yield at, _Load(own, shape, masks, task.guard if access.source in stored else 1)


def _fitting(loads: Sequence[_Load], words: int) -> list[_Load]:
    """The smallest, as many as fit."""
    ordered = sorted(dict.fromkeys(loads), key=lambda load: load.words)
    return [
        x for x, taken in zip(ordered, accumulate(x.words for x in ordered), strict=True) if taken <= words
    ]
