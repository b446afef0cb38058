"""The kernel that takes a loop through a range of steps.

Every thread evaluates the step's conditions and sizes for itself, from the same values, so all
take the same branches, meet the same barriers, and leave together when the loop stops or a guard fires.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from scanengine.gpu.barriers import Barrier
from scanengine.gpu.chip import ALIGNMENT, padded_bytes
from scanengine.gpu.kernels import CudaKernel
from scanengine.gpu.pieces import Piece, written_by
from scanengine.gpu.points import MAX_THREADS, WARP, Points, Threads, power_of_two
from scanengine.gpu.schedules import Plan
from scanengine.gpu.tiles import write_product
from scanengine.graph.sizes import Atom, Substitution, ceil_divide, leaves, maximum, minimum
from scanengine.lowering.c_source import KernelBody, Writer, memory_type
from scanengine.lowering.kernel import Access, Kernel
from scanengine.lowering.program import Fail, Product, Read, Statement, sizes_of
from scanengine.lowering.steps import StepWriter
from scanengine.lowering.views import Variable
from scanengine.perform import Status

_COUNTER_WORDS = 16
"""Each team's barrier has a cache line to itself."""


class Control(NamedTuple):
    """The variables that the executor sets for each range."""

    begin: Variable
    end: Variable
    words: Variable
    """The address of zeroed memory: the report, and then the barriers' counters."""


class StepsKernel(StepWriter):
    """Its report is a status, the last values of the step's variables, and then the facts of a guard."""

    def __init__(self, plan: Plan, number_of: Callable[[Fail], int], report_words: int) -> None:
        super().__init__(Writer(), plan.division.step.loop)
        self._plan = plan
        self._step = plan.division.step
        self._number_of = number_of
        self._written = written_by([*plan.chip.pieces.values(), *plan.chip.stores])
        self.report_words = report_words
        counters = plan.teams if plan.is_cooperative else 0
        self.control_words = self.report_words + counters * _COUNTER_WORDS

    def write(self, control: Control) -> CudaKernel:
        plan, out, division = self._plan, self.out, self._plan.division
        threads = plan.threads
        blocks = minimum(division.bands, plan.teams) * division.members
        first, step = f"blockIdx.x / {division.members}", f"gridDim.x / {division.members}"
        if plan.threads == 1:
            threads = 1 if division.bands == 1 else max(power_of_two(division.bands, MAX_THREADS // 2), WARP)
            blocks = ceil_divide(blocks, threads)
            first, step = f"blockIdx.x*{threads}LL + threadIdx.x", f"gridDim.x*{threads}LL"
        arguments, parameters = self._parameters()
        with out.braces(f"({', '.join(parameters)})"):
            self._declare()
            band, bands = out.bind(division.band), out.size(division.bands)
            with out.braces(f"for (i64 {band} = {first}; {band} < {bands}; {band} += {step})"):
                self._band()
            self._report()
        return CudaKernel(
            out.text(), [*control, *arguments], blocks, threads, plan.shared_bytes, plan.is_cooperative
        )

    def _parameters(self) -> tuple[list[Atom], list[str]]:
        plan, step, out, chip = self._plan, self._step, self.out, self._plan.chip
        pieces = [*chip.loads, *chip.pieces.values(), *chip.stores]
        sizes = [size for each in (step.loop, *step.statements) for size in sizes_of(each)]
        sizes += [size for piece in pieces for size in (*piece.local().sizes(), *piece.limits.values())]
        own = (step.loop.counter, plan.division.band, plan.division.member)
        scalars = [atom for atom in dict.fromkeys([*leaves(sizes), *step.assigned]) if atom not in own]
        parameters = ["i64 begin", "i64 end", "i64 *report", *(f"i64 {out.bind(atom)}" for atom in scalars)]
        buffers = dict.fromkeys(
            b for piece in pieces for b in piece.kernel.buffers() if b not in chip.buffers
        )
        for buffer in buffers:
            # What another thread may write must not be `__restrict__`, or a load could pass a barrier.
            constant = "" if buffer in self._written else "const "
            restrict = "__restrict__ " if constant or plan.threads == 1 else ""
            name = out.bind(buffer.address, "p")
            parameters.append(f"{constant}{memory_type(buffer.dtype)} *{restrict}{name}")
        return [*scalars, *(buffer.address for buffer in buffers)], parameters

    def _declare(self) -> None:
        plan, out, members = self._plan, self.out, self._plan.division.members
        offset = plan.sums_bytes
        if plan.shared_bytes:
            out.line(f"extern __shared__ __align__({ALIGNMENT}) u8 se_chip[];")
        for buffer in plan.chip.buffers:
            kind, name = memory_type(buffer.dtype), out.bind(buffer.address, "chip")
            if plan.threads == 1:
                out.line(f"{kind} {name}[{buffer.count}];")
            else:
                out.line(f"{kind} *const {name} = ({kind} *)(se_chip + {offset});")
                offset += padded_bytes(buffer)
        if plan.is_cooperative:
            counter = f"(u64 *)report + {self.report_words} + blockIdx.x / {members} * {_COUNTER_WORDS}"
            out.line(f"se_team<{members}> team = {{{counter}, 0}};")
            out.line(f"const i64 {out.bind(plan.division.member)} = blockIdx.x % {members};")
        out.define([plan.division.bands, self.loop.count])
        if self._step.reports:
            out.line("const bool reports = blockIdx.x == 0 && threadIdx.x == 0;")
            out.line(f"i64 status = {Status.FINISHED:d};")

    def _band(self) -> None:
        out, chip = self.out, self._plan.chip
        for piece in chip.loads:
            self._points(piece)
        self._barrier(Barrier.BLOCK)
        out.line(f"#pragma unroll {4 if self._plan.threads == 1 and not self._step.reports else 1}")
        self.steps()
        self._barrier(Barrier.BLOCK)
        for piece in chip.stores:
            self._points(piece)
        self._barrier(Barrier.BLOCK)

    def _barrier(self, barrier: Barrier) -> None:
        if barrier and self._plan.threads > 1:
            self.out.line("team.wait();" if barrier is Barrier.GRID else "__syncthreads();")

    def _points(self, piece: Piece, ahead: Sequence[Access] = ()) -> None:
        with self.out.braces():
            Points(self.out, piece.local(), Threads(self._plan.threads), piece.limits, ahead).write()

    def statement(self, statement: Statement) -> None:
        self._barrier(self._plan.barriers.get(statement, Barrier.NONE))
        super().statement(statement)

    def work(self, statement: Kernel | Product) -> None:
        piece = self._plan.chip.pieces[statement]
        if statement in self._step.products:
            with self.out.braces():
                write_product(self.out, piece, self._plan.threads, "se_chip")
        else:
            self._points(piece, self._ahead(piece) if statement in self.loop.body else ())

    def _ahead(self, piece: Piece) -> list[Access]:
        """Where `piece` will read its sequences some steps later. Waiting for main memory would take longer
        than the rest of a step."""
        step, loop = self._step, self.loop
        if step.reports or self._plan.threads == 1:  # which may not get there; or which is unrolled instead
            return []
        now = loop.counter.size
        later = Substitution(
            {loop.counter: maximum(now - 2, 0) if loop.reverse else minimum(now + 2, loop.count - 1)}
        )
        return [
            replace(access, offset=later(access.offset))
            for access, _ in Piece(piece.local(), {}).touches()
            if access.source not in self._written
            and not step.is_fixed([access.offset])
            and not access.lookups
        ]

    def read(self, statement: Read) -> str:
        load = self._plan.chip.pieces[statement].local()
        self.out.define(load.sizes())
        KernelBody(load, self.out).compute(())
        return "v0"

    def record(self, guard: Fail) -> int:
        for at, fact in enumerate(guard.facts, 1 + len(self._step.assigned)):
            self.out.line(f"if (reports) report[{at}] = {self.out.size(fact)};")
        return self._number_of(guard)

    def _report(self) -> None:
        if self._step.reports:
            with self.out.braces("done: if (reports)"):
                for at, value in enumerate(["status", *map(self.out.name, self._step.assigned)]):
                    self.out.line(f"report[{at}] = {value};")
