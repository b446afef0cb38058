"""From a program's statements to functions: one for a kernel, or one for a loop and all that it holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

from scanengine.graph.sizes import Size, at_most, ceil_divide, minimum
from scanengine.loopir import ir
from scanengine.loopir.control import Lowering
from scanengine.loopir.fuse import fuse_sweeps
from scanengine.loopir.matmul import lower_matmul, lower_pack
from scanengine.loopir.nests import lower_kernel
from scanengine.loopir.partition import Target
from scanengine.loopir.tiles import Tile, tiling_of
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.program import Fail, Loop, MatmulCall, Pack, flattened
from scanengine.perform import Status

Failing = Callable[[Fail], tuple[int, Sequence[int]]]
"""Gives a guard its number, and the registers for its facts."""

_WORK_BETWEEN_POLLS = 1 << 20


def work_function(statement: Kernel | MatmulCall | Pack, target: Target) -> ir.Function:
    lowering = _CpuLowering(target, None)
    lowering.statement(statement)
    return ir.Function(ir.Convention.ENTRY, _entry_parameters(), lowering.out.finish())


def loop_function(loop: Loop, target: Target, failing: Failing) -> ir.Function:
    """It takes the steps from ``begin`` to ``end``, for one of ``parts`` tiles of the batch."""
    given, lowering = _entry_parameters(), _CpuLowering(target, failing)
    (begin, end, part, parts), out = (each.size for each in given), lowering.out
    if tiling := tiling_of(loop, target):
        loop = fuse_sweeps(loop)
    with (
        tiling.each_tile(out, part, parts) if tiling else nullcontext() as tile,
        out.loop(begin, end) as done,
    ):
        lowering.tile = tile
        lowering.step(loop, done)
        if loop.stop != 0:
            with out.only_if(loop.stop):
                out.emit(ir.Exit(Status.STOPPED))
    return ir.Function(
        ir.Convention.ENTRY,
        given,
        out.finish(),
        scratch=frozenset(loop.scratch),
        private=tiling is not None,
        flushes_subnormals=loop.is_gradient,
    )


def _entry_parameters() -> tuple[ir.Var, ...]:
    return tuple(ir.Var() for _ in ("begin", "end", "part", "parts"))


class _CpuLowering(Lowering):
    def __init__(self, target: Target, failing: Failing | None) -> None:
        super().__init__()
        self.tile: Tile | None = None
        self._target, self._failing = target, failing
        self._step: Size = 0

    def step(self, loop: Loop, done: Size) -> None:
        outer, self._step = self._step, loop.counter.size
        with self.substituting({loop.counter: loop.position(done)}):
            for statement in loop.body:
                self.statement(statement)
        self._step = outer

    def fail(self, guard: Fail) -> None:
        assert self._failing, "only a loop has guards"
        number, registers = self._failing(guard)
        for register, fact in zip(registers, guard.facts, strict=True):
            self.out.emit(ir.Store(ir.REGISTERS, register, ir.Index(fact)))
        self.out.emit(ir.Exit(number))

    def work(self, work: Kernel | MatmulCall | Pack) -> None:
        with self.out.group():
            self._work(work)

    def _work(self, work: Kernel | MatmulCall | Pack) -> None:
        may_split = self.tile is None
        if isinstance(work, Kernel):
            lower_kernel(
                self.out, self.tile.of_kernel(work) if self.tile else work, self._target, may_split=may_split
            )
        elif isinstance(work, Pack):
            lower_pack(self.out, work, self._target)
        else:
            work = self.tile.of_product(work) if self.tile else work
            lower_matmul(self.out, work, self._target, self._step, may_split=may_split)

    def loop(self, loop: Loop) -> None:
        """One that may be long runs in chunks, between which it tells the runtime how much it has done."""
        out, count = self.out, self.out.index(loop.count)
        works = (each.work for each in flattened(loop.body) if isinstance(each, Kernel | MatmulCall))
        work = 1 + sum(each for each in works if isinstance(each, int))  # the others tell it themselves
        if at_most(count * work, _WORK_BETWEEN_POLLS // 64):
            self._steps(replace(loop, count=count), 0, count)
            return
        chunk = max(_WORK_BETWEEN_POLLS // work, 1)
        with out.loop(0, ceil_divide(count, chunk), until=loop.stop) as each:
            end = out.index(minimum((each + 1) * chunk, count))
            self._steps(replace(loop, count=count), each * chunk, end)
            out.emit(ir.Call(ir.POLL, (ir.Address(ir.REGISTERS, 0), (end - each * chunk) * work)))

    def _steps(self, loop: Loop, begin: Size, end: Size) -> None:
        with self.out.loop(begin, end, until=loop.stop) as done:
            self.step(loop, done)
