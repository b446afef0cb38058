"""From a program's statements to functions: one for a kernel, or one for a loop and all that it holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

from scanengine.graph.sizes import Size, at_most, ceil_divide, minimum
from scanengine.loopir import ir
from scanengine.loopir.builder import Builder, cast
from scanengine.loopir.fuse import fuse_sweeps
from scanengine.loopir.matmul import lower_matmul, lower_pack
from scanengine.loopir.nests import lower_kernel
from scanengine.loopir.partition import Target
from scanengine.loopir.tiles import Tile, tiling_of
from scanengine.loopir.walk import Copier
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.program import Assign, Fail, If, Loop, Pack, Product, Read, Statement, flattened
from scanengine.ops.leaves import INDEX
from scanengine.perform import Status

Failing = Callable[[Fail], tuple[int, Sequence[int]]]
"""Gives a guard its number, and the registers for its facts."""

_WORK_BETWEEN_POLLS = 1 << 20


def work_function(statement: Kernel | Product | Pack, target: Target) -> ir.Function:
    lowering = _Lowering(target, None)
    lowering.statement(statement)
    return ir.Function(ir.Convention.ENTRY, _entry_parameters(), lowering.out.finish())


def loop_function(loop: Loop, target: Target, failing: Failing) -> ir.Function:
    """It takes the steps from ``begin`` to ``end``, for one of ``parts`` tiles of the batch."""
    given, lowering = _entry_parameters(), _Lowering(target, failing)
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


class _Lowering:
    def __init__(self, target: Target, failing: Failing | None) -> None:
        self.out = Builder()
        self.tile: Tile | None = None
        self._target, self._failing = target, failing
        self._step: Size = 0

    def step(self, loop: Loop, done: Size) -> None:
        outer, position = (self.out, self._step), loop.position(done)
        self.out, self._step = Builder(), loop.counter.size
        for statement in loop.body:
            self.statement(statement)
        body, (self.out, self._step) = self.out.finish(), outer
        for each in Copier({loop.counter: position}).block(body):
            self.out.emit(each)

    def statement(self, statement: Statement) -> None:
        out = self.out
        match statement:
            case Kernel() | Product() | Pack():
                with out.group():
                    self._work(statement)
            case Assign(variable, value):
                out.emit(ir.Set(variable, ir.Index(value)))
            case Read(variable, view):
                out.emit(ir.Set(variable, cast(ir.Load(view.buffer, view.offset), INDEX)))
            case If(condition, body):
                with out.only_if(condition):
                    for each in body:
                        self.statement(each)
            case Fail() if self._failing:
                number, registers = self._failing(statement)
                for register, fact in zip(registers, statement.facts, strict=True):
                    out.emit(ir.Store(ir.REGISTERS, register, ir.Index(fact)))
                out.emit(ir.Exit(number))
            case Loop():
                self._inner_loop(statement)
            case _:
                raise AssertionError(f"{type(statement).__name__} is for the executor")

    def _work(self, work: Kernel | Product | Pack) -> None:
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

    def _inner_loop(self, loop: Loop) -> None:
        """One that may be long runs in chunks, between which it tells the runtime how much it has done."""
        out, count = self.out, self.out.index(loop.count)
        works = (each.work for each in flattened(loop.body) if isinstance(each, Kernel | Product))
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
