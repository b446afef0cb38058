"""The loop IR of the kernel that takes a loop through a range of steps.

Every thread works out the step's conditions and sizes for itself, from the same values, so all
take the same branches, meet the same barriers, and leave together when the loop stops or a guard fires.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from scanengine.gpu.allreduce import SYNC_BLOCK, Allreduce, Mailboxes
from scanengine.gpu.mesh import Mesh
from scanengine.gpu.persistent.barriers import Barrier
from scanengine.gpu.persistent.pieces import Piece
from scanengine.gpu.persistent.prefetch import Pipeline
from scanengine.gpu.tasks import Task, lower_task
from scanengine.graph.sizes import Atom, Size, bounds, floor_divide, less, minimum, product
from scanengine.loopir import ir
from scanengine.loopir.control import Lowering
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.program import Fail, Loop, Pack, Product, Statement
from scanengine.lowering.views import Buffer
from scanengine.perform import Status

_COUNTER_WORDS = 16
"""Each team's barrier has a cache line to itself."""


class Report(NamedTuple):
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
    work: Mapping[Piece, Task | ir.Call]
    pipelines: Mapping[Loop, Pipeline]
    barriers: Mapping[Statement, Barrier]
    team: Sequence[int]
    """The dimensions that a barrier across the grid spans."""


class StepsLowering(Lowering):
    def __init__(
        self, mesh: Mesh, schedule: Schedule, report: Report, control: Buffer, most_blocks: int
    ) -> None:
        """`control`, zeroed before each range, holds the report, the barriers' counters and the mailboxes."""
        super().__init__()
        self._mesh, self._schedule, self._report, self._control = mesh, schedule, report, control
        self.words = Mailboxes(control, report.words, most_blocks)
        self.allreduce = Allreduce(mesh, self.words)
        self._reports = less(mesh.given[0].size + mesh.given[1].size, 1)
        self._expected = ir.Var(most=2**31 - 2)
        if Barrier.GRID in schedule.barriers.values():
            team, _ = mesh.block_number(mesh.others(schedule.team))
            self._counter = ir.Address(
                control, self.words.take(most_blocks * _COUNTER_WORDS) + team * _COUNTER_WORDS
            )
            self.out.emit(ir.Let(self._expected, ir.Index(0)))

    def function(self, prologue: ir.Block) -> ir.Function:
        if self._report.words:
            self._tell(0, Status.FINISHED)
        for statement in self._schedule.statements:
            self.statement(statement)
        body = (*prologue, *self.allreduce.declarations.finish(), *self.out.finish())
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
                _, members = self._mesh.block_number(self._schedule.team)
                self.out.emit(ir.Set(self._expected, ir.Index(self._expected.size + members)))
                self.out.emit(ir.Call(ir.Routine("sync_grid"), (self._counter, self._expected.size)))
        super().statement(statement)

    def work(self, work: Kernel | Product | Pack) -> None:
        assert isinstance(work, Piece)
        match self._schedule.work.get(work):
            case Task() as task:
                lower_task(self.out, task, self.allreduce)
            case ir.Call() as call:
                self.out.emit(call)

    def loop(self, loop: Loop) -> None:
        out, pipeline = self.out, self._schedule.pipelines[loop]
        is_outermost = loop in self._schedule.statements
        count = loop.count if is_outermost else out.index(loop.count, bounds(loop.count)[1])
        for buffer in pipeline.buffers():
            out.emit(ir.Alloc(buffer))
        with out.only_if(1 if is_outermost else less(0, count)):
            for task in pipeline.invariants:
                lower_task(out, task, self.allreduce)
            chunks = floor_divide(count, pipeline.steps)
            self._chunks(loop, 0, chunks, pipeline.steps)
            if (left := count - chunks * pipeline.steps) != 0:
                self._chunks(loop, count - left, out.index(left, pipeline.steps - 1), 1)

    def _chunks(self, loop: Loop, first: Size, count: Size, steps: int) -> None:
        """`count` chunks of `steps` steps. The last asks for its own rows again, which saves a branch."""
        out, is_outermost = self.out, loop in self._schedule.statements
        streams, most = self._schedule.pipelines[loop].streams, bounds(count)[1]
        with out.only_if(less(0, count) if streams else 0):
            self._fetch(loop, first, steps)
        with out.loop(0, count, until=0 if is_outermost else loop.stop, most=most) as chunk:
            for _, ahead, current in streams:
                words = steps * product(ahead.shape[1:])
                assert isinstance(words, int)
                with out.loop(0, words, unroll=words, most=words - 1) as at:
                    out.emit(ir.Store(current, at, ir.Load(ahead, at)))
            if streams:
                self._fetch(loop, first + out.index(minimum(chunk + 1, count - 1), most) * steps, steps)
            with self._each_step(loop, first + chunk * steps, steps):
                for statement in loop.body:
                    self.statement(statement)
                with self.out.only_if(loop.stop if is_outermost else 0):
                    self._exit(Status.STOPPED)

    def _fetch(self, loop: Loop, first: Size, steps: int) -> None:
        with self._each_step(loop, first, steps):
            for stream in self._schedule.pipelines[loop].streams:
                lower_task(self.out, stream.fetch, self.allreduce)

    @contextmanager
    def _each_step(self, loop: Loop, first: Size, steps: int) -> Iterator[None]:
        """Those of the chunk that starts after `first` steps."""
        unrolled = self.out.loop(0, steps, unroll=steps, most=steps - 1) if steps > 1 else nullcontext(0)
        with unrolled as place:
            values = {loop.counter: loop.position(first + place), self._schedule.pipelines[loop].place: place}
            with self.substituting(values):
                yield
