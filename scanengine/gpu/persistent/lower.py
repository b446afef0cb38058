"""The loop IR of the kernel that takes a loop through a range of steps.

Every thread works out the step's conditions and sizes for itself, from the same values, so all
take the same branches, meet the same barriers, and leave together when the loop stops or a guard fires.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from scanengine.gpu.allreduce import SYNC_BLOCK, Mailboxes, MeshAllreduce
from scanengine.gpu.mesh import Mesh
from scanengine.gpu.persistent.barriers import Barrier
from scanengine.gpu.persistent.prefetch import Pipeline, registers_of
from scanengine.gpu.persistent.step_kernels import StepKernel
from scanengine.gpu.tasks import ThreadTask, lower_task
from scanengine.graph.sizes import Atom, Size, bounds, floor_divide, less, product
from scanengine.loopir import ir
from scanengine.loopir.control import Lowering
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.program import Fail, Loop, MatmulCall, Pack, Statement
from scanengine.lowering.views import Buffer, Source
from scanengine.perform import Status

_COUNTER_WORDS = 16
"""Each group of blocks' barrier has a cache line to itself."""


class RangeReport(NamedTuple):
    """What the host hears after a range: a status, the last values of `variables`, and a guard's facts."""

    variables: Sequence[Atom]
    guards: Sequence[Fail]
    first_number: int
    """That of the first guard."""
    may_stop: bool

    @property
    def facts(self) -> int:
        return max((len(guard.facts) for guard in self.guards), default=0)

    @property
    def words(self) -> int:
        return 1 + len(self.variables) + self.facts if self.variables or self.guards or self.may_stop else 0


class Schedule(NamedTuple):
    statements: Sequence[Statement]
    work: Mapping[StepKernel, ThreadTask | ir.Call]
    on_chip: Mapping[Buffer, bool]
    """With whether it is in shared memory, and not in registers."""
    pipelines: Mapping[Loop, Pipeline]
    barriers: Mapping[Statement, Barrier]
    group: Sequence[int]
    """The dimensions that a barrier across the grid spans."""

    @property
    def allreduces(self) -> int:
        """Those across blocks."""
        tasks = (each for each in self.work.values() if isinstance(each, ThreadTask))
        return sum(len({at for how in task.storing for at in how.across_blocks}) for task in tasks)


class StepsLowering(Lowering):
    def __init__(
        self, mesh: Mesh, schedule: Schedule, report: RangeReport, control: Buffer, most_blocks: int
    ) -> None:
        """`control`, zeroed before each range, holds the report, the barriers' counters and the mailboxes."""
        super().__init__()
        self._mesh, self._schedule, self._report, self._control = mesh, schedule, report, control
        self.words = Mailboxes(control, report.words, most_blocks)
        self._allreduce = MeshAllreduce(mesh, self.words)
        self._reports = less(mesh.given[0].size + mesh.given[1].size, 1)
        self._in_flight = set[Source](schedule.on_chip)
        self._expected = ir.Var(most=2**31 - 2)
        if Barrier.GRID in schedule.barriers.values():
            group, _ = mesh.block_number(mesh.others(schedule.group))
            self._counter = ir.Address(
                control, self.words.take(most_blocks * _COUNTER_WORDS) + group * _COUNTER_WORDS
            )
            self.out.emit(ir.Let(self._expected, ir.Index(0)))

    def function(self, prologue: ir.Block) -> ir.Function:
        if self._report.words:
            self._tell(0, Status.FINISHED)
        for statement in self._schedule.statements:
            self.statement(statement)
        body = (*prologue, *self._allreduce.declarations.finish(), *self.out.finish())
        told = (
            ir.Store(self._control, at, ir.Index(x.size)) for at, x in enumerate(self._report.variables, 1)
        )
        return self._mesh.function(
            body, (ir.If(self._reports, tuple(told)),) if self._report.variables else ()
        )

    def _tell(self, word: int, value: Size) -> None:
        with self.out.only_if(self._reports):
            self.out.emit(
                ir.Store(self._control, word, ir.Index(int(value) if isinstance(value, int) else value))
            )

    def _exit(self, status: int) -> None:
        self._tell(0, status)
        self.out.emit(ir.Exit(status))

    def fail(self, guard: Fail) -> None:
        for word, fact in enumerate(guard.facts, 1 + len(self._report.variables)):
            self._tell(word, fact)
        self._exit(self._report.first_number + self._report.guards.index(guard))

    def statement(self, statement: Statement) -> None:
        match self._schedule.barriers.get(statement):
            case Barrier.BLOCK:
                self.out.emit(SYNC_BLOCK)
            case Barrier.GRID:
                _, count = self._mesh.block_number(self._schedule.group)
                self.out.emit(ir.Set(self._expected, ir.Index(self._expected.size + count)))
                self.out.emit(ir.Call(ir.Routine("sync_grid"), (self._counter, self._expected.size)))
        super().statement(statement)

    def work(self, work: Kernel | MatmulCall | Pack) -> None:
        assert isinstance(work, StepKernel)
        match self._schedule.work.get(work):
            case ThreadTask() as task:
                lower_task(self.out, task, self._allreduce)
                if not {*task.buffers()} <= self._schedule.on_chip.keys():
                    self._in_flight.update(store.access.source for store in task.stores)
            case ir.Call() as call:
                self.out.emit(call)

    def loop(self, loop: Loop) -> None:
        out, pipeline = self.out, self._schedule.pipelines[loop]
        is_outermost = loop in self._schedule.statements
        count = loop.count if is_outermost else out.index(loop.count, bounds(loop.count)[1])
        for task in (*pipeline.invariants, *pipeline.sequences):
            out.emit(ir.Alloc(registers_of(task)))
        with out.only_if(1 if is_outermost else less(0, count)):
            for task in pipeline.invariants:
                lower_task(out, task, self._allreduce)
            self._await(pipeline)
            if not pipeline.sequences:
                self._plainly(loop, count, is_outermost)
                return
            chunks = floor_divide(count, pipeline.steps)
            self._pipelined(loop, 0, chunks, pipeline.steps)
            if (left := count - chunks * pipeline.steps) != 0:
                self._pipelined(loop, count - left, out.index(left, pipeline.steps - 1), 1)

    def _await(self, pipeline: Pipeline) -> None:
        """Whatever was loaded to registers before the loop."""
        loaded = (
            x for x, is_shared in self._schedule.on_chip.items() if x in self._in_flight and not is_shared
        )
        for buffer in (*loaded, *map(registers_of, pipeline.invariants)):
            assert isinstance(buffer.count, int)
            self.out.emit(ir.Call(ir.Routine("await", constants=(buffer.count,)), (ir.Address(buffer, 0),)))
        self._in_flight.clear()

    def _plainly(self, loop: Loop, count: Size, is_outermost: bool) -> None:
        until = 0 if is_outermost else loop.stop
        with self.out.loop(0, count, until=until, steps=1, most=bounds(count)[1]) as done:
            self._steps(loop, done, 1)
            with self.out.only_if(loop.stop if is_outermost else 0):
                self._exit(Status.STOPPED)

    def _pipelined(self, loop: Loop, first: Size, count: Size, steps: int) -> None:
        """`count` chunks of `steps` steps, which follow `first` steps. A pass asks for the rows of one chunk
        and takes the steps of the one before it.

        Both are under conditions, with no prologue. Otherwise NVIDIA's assembler mixes the two to save
        registers, and the steps then wait for loads that were only just issued.
        """
        pipeline = self._schedule.pipelines[loop]
        noted = steps if steps == pipeline.steps else 0  # the loop of leftover steps is not marked
        with self.out.loop(0, count + 1, steps=noted, most=bounds(count)[1]) as chunk:
            start = first + chunk * steps
            for rows in map(registers_of, pipeline.sequences):
                with self.out.unrolled(words := steps * product(rows.shape[1:])) as at:
                    self.out.emit(ir.Store(rows, at, ir.Load(rows, words + at)))
            with self.out.only_if(less(chunk, count)), self._each_step(loop, start, steps, steps):
                for sequence in pipeline.sequences:
                    lower_task(self.out, sequence, self._allreduce)
            with self.out.only_if(less(0, chunk)):
                self._steps(loop, start - steps, steps)

    def _steps(self, loop: Loop, first: Size, steps: int) -> None:
        with self._each_step(loop, first, steps, 0):
            for statement in loop.body:
                self.statement(statement)

    @contextmanager
    def _each_step(self, loop: Loop, first: Size, steps: int, place: Size) -> Iterator[None]:
        """Those that follow `first` steps. Their rows are in the sequences' registers from `place` on."""
        with self.out.unrolled(steps) as at:
            own = self._schedule.pipelines[loop].place
            with self.substituting({loop.counter: loop.position(first + at), own: place + at}):
                yield
