"""The C functions of a program: one for each kernel, and a step function for each innermost loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from scanengine.cpu.kernels import board_size, write_kernel
from scanengine.cpu.libraries import CFunction, Routine
from scanengine.cpu.sharing import ROUND, may_be_cut, share_of, shared_work
from scanengine.graph.sizes import Atom, Shape, Size, at_most, leaves
from scanengine.lowering.assemble import Assembler
from scanengine.lowering.block import SMALL_STATE
from scanengine.lowering.c_source import Writer, from_memory, memory_type, value_type
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.program import (
    Fail,
    Loop,
    Pack,
    Product,
    Read,
    Statement,
    assigned_in,
    buffers_of,
    flattened,
    sizes_of,
    written_in,
)
from scanengine.lowering.steps import StepWriter
from scanengine.lowering.views import Buffer, Variable, View
from scanengine.perform import MAX_KERNEL_PARTS, SHARE_OUT_REGISTER, Status

Work = Kernel | Product | Pack

_MAX_INLINE = 400
"""A longer step is a series of calls, because a compiler's time grows faster than a function's length."""
_LOCAL_SCRATCH = 1024
_LOCAL_BYTES = 1 << 15
"""Buffers of up to so many elements become C arrays, which the compiler can keep in registers."""


class Module:
    """A program's functions. They find sizes, addresses and each other in the executor's registers, ``r``."""

    def __init__(self, assembler: Assembler, threads: int, vector_bytes: int) -> None:
        self.assembler = assembler
        self.threads = threads
        self._vector_bytes = vector_bytes
        self.functions: dict[int, CFunction | Routine] = {}
        """By the register that is to hold the function's address."""

    def task(self, statement: Work, step: Size = 0) -> int:
        """Add a function that does one part of `statement`, and return its register."""
        out = Writer()
        with out.braces("(const i64 *r, int part, int parts)"):
            self.fetch(out, [statement], also=(step,))
            self.write(out, statement, step, divided=True)
        return self._add(CFunction("void", out.text()))

    def subroutine(self, statement: Work, given: Sequence[Atom]) -> int:
        """Add a function that does all of `statement`, and takes the step and the rows as arguments."""
        out = Writer()
        with out.braces(f"(const i64 *r, {', '.join(f'i64 {out.bind(atom)}' for atom in given)})"):
            self.fetch(out, [statement], given)
            self.write(out, statement, given[0].size, divided=False)
        return self._add(CFunction("void", out.text()))

    def steps(self, loop: Loop, *, by_rows: bool) -> int:
        """Add a function that advances `loop` through a range of steps, and return its register."""
        out = Writer()
        with out.braces("(i64 *r, i64 begin, i64 end, int part, int parts)"):
            _StepFunction(self, out, loop, by_rows).write()
        return self._add(CFunction("int", out.text()))

    def _add(self, function: CFunction | Routine) -> int:
        register = self.assembler.new_registers()
        self.functions[register] = function
        return register

    def fetch(
        self, out: Writer, statements: Sequence[Statement], given: Sequence[Atom] = (), also: Shape = ()
    ) -> None:
        """Give a name to each variable and buffer that `statements` use."""
        read = leaves([*also, *(size for each in statements for size in sizes_of(each))])
        for atom in dict.fromkeys([*read, *assigned_in(statements)]):
            if atom not in given:
                out.line(f"i64 {out.bind(atom)} = {self.register(atom)};")
        for buffer in dict.fromkeys(buffer for each in statements for buffer in buffers_of(each)):
            kind = memory_type(buffer.dtype)
            out.line(
                f"{kind} *const {out.bind(buffer.address, 'p')} = ({kind} *){self.register(buffer.address)};"
            )

    def register(self, atom: Atom) -> str:
        return f"r[{self.assembler.register(atom)}]"

    def write(self, out: Writer, statement: Work, step: Size, *, divided: bool) -> None:
        if isinstance(statement, Kernel):
            parts = self.threads if at_most(statement.work, ROUND) else max(self.threads, MAX_KERNEL_PARTS)
            is_cut = divided and may_be_cut(statement, self.threads)
            board = self.assembler.new_registers(board_size(statement, parts)) if is_cut else None
            write_kernel(out, statement, self._vector_bytes, board)
            return

        def start(view: View) -> str:
            return f"{out.pointer(view.buffer)} + {out.size(view.offset)}"

        arguments: list[Size | View]
        if isinstance(statement, Pack):
            matrix = statement.matrix
            function, arguments = (
                "se_pack",
                [*matrix.shape, matrix, *matrix.strides, statement.packed.whole()],
            )
        else:
            a, b, c = statement.a, statement.b, statement.result
            function, arguments = (
                "se_product",
                [*c.shape, b.shape[1], a, a.strides[0], b, c, c.strides[0], step],
            )
        kind = value_type(buffers_of(statement)[0].dtype)
        routine = self._add(Routine(function, kind))
        types = ", ".join("void *" if isinstance(x, View) else "i64" for x in arguments)
        with out.braces():
            out.define(sizes_of(statement))
            listed = ", ".join(start(x) if isinstance(x, View) else out.size(x) for x in arguments)
            share = "part, parts" if divided else "0, 1"
            out.line(f"((void (*)({types}, int, int))r[{routine}])({listed}, {share});")


class _StepFunction(StepWriter):
    def __init__(self, module: Module, out: Writer, loop: Loop, by_rows: bool) -> None:
        super().__init__(out, loop)
        self.module = module
        self.by_rows = by_rows
        self.everything = list(flattened([loop]))
        self.band = Variable(), Variable()
        """The first of this thread's rows, and how many it has."""
        work = [each for each in self.everything if isinstance(each, Kernel | Product)]
        self.shared_out = [] if by_rows else shared_work(loop, module.threads)
        self.is_long = sum(len(each.instructions) for each in work if isinstance(each, Kernel)) > _MAX_INLINE

    def write(self) -> None:
        out, loop = self.out, self.loop
        self.module.fetch(out, self.everything)
        out.define([loop.count, loop.rows or 0])
        if self.by_rows:
            rows, first = out.size(loop.rows or 0), out.bind(self.band[0])
            out.line(f"const i64 {first} = {rows}*part/parts;")
            out.line(f"const i64 {out.bind(self.band[1])} = {rows}*(part + 1)/parts - {first};")
        copies_back = [] if self.is_long else self._make_locals()
        out.line(f"int status = {Status.FINISHED:d};")
        if loop.origin.backward:
            out.line("SE_BEGIN_FLUSHING;")
        self.steps()
        out.line("done:;")
        if loop.origin.backward:
            out.line("SE_END_FLUSHING;")
        for line in copies_back:
            out.line(line)
        out.line("return status;")

    def _make_locals(self) -> list[str]:
        """Declare the local arrays. Returns the lines that copy the states among them back."""
        kernels = [each for each in self.everything if isinstance(each, Kernel)]
        written = written_in(self.loop.body)
        elsewhere = {buffer for each in self.shared_out for buffer in buffers_of(each)}
        scratch = set(self.loop.scratch)
        copies_back, room = [], _LOCAL_BYTES
        for buffer in dict.fromkeys(buffer for kernel in kernels for buffer in kernel.buffers()):
            limit = _LOCAL_SCRATCH if buffer in scratch else 0 if self.by_rows else SMALL_STATE
            count = buffer.count
            if isinstance(count, int) and 0 < count <= min(limit, room // 8) and buffer not in elsewhere:
                room -= count * buffer.dtype.itemsize
                home, local = self.out.pointer(buffer), self._declare(buffer, count)
                if buffer not in scratch:
                    # After a memcpy, GCC would keep a float state in an integer register.
                    each = f"for (int i = 0; i < {count}; i++)"
                    self.out.line(f"{each} {local}[i] = {home}[i];")
                    copies_back += [f"{each} {home}[i] = {local}[i];"] if buffer in written else []
        return copies_back

    def _declare(self, buffer: Buffer, count: int) -> str:
        local = self.out.bind(buffer.address, "local")
        aligned = "_Alignas(SE_VECTOR_BYTES) " if count > 1 else ""
        self.out.line(f"{aligned}{memory_type(buffer.dtype)} {local}[{count}];")
        return local

    def begin_step(self) -> None:
        if self.shared_out:  # whose functions find the counter in its register
            self.out.line(f"{self.module.register(self.loop.counter)} = {self.out.name(self.loop.counter)};")

    def _share_out(self, work: Kernel | Product) -> None:
        out, share = self.out, share_of(work)
        function = f"((int (*)(void *, i64 *, i64, i64, i64))r[{SHARE_OUT_REGISTER}])"
        with out.braces():
            out.define(share)
            task = self.module.task(work, self.loop.counter.size)
            call = f"{function}((void *)r[{task}], r, {', '.join(map(out.size, share))})"
            out.line(f"if ({call}) {{ status = {Status.INTERRUPTED:d}; goto done; }}")

    def work(self, statement: Kernel | Product) -> None:
        out, work = self.out, statement
        if work in self.shared_out:
            self._share_out(work)
            return
        first, count = (variable.size for variable in self.band)
        if self.by_rows and isinstance(work, Kernel):
            work = work.band(first, count)
        elif self.by_rows and isinstance(work, Product):
            work = replace(work, a=work.a.rows(first, count), result=work.result.rows(first, count))
        if self.is_long:
            given = [self.loop.counter, *(self.band if self.by_rows else ())]
            function = f"((void (*)(i64 *{', i64' * len(given)}))r[{self.module.subroutine(work, given)}])"
            out.line(f"{function}(r, {', '.join(map(out.name, given))});")
        else:
            self.module.write(out, work, self.loop.counter.size, divided=False)

    def assign(self, variable: Atom, expression: str) -> None:
        super().assign(variable, f"{self.module.register(variable)} = {expression}")

    def read(self, statement: Read) -> str:
        view = statement.view
        return from_memory(
            f"{self.out.pointer(view.buffer)}[{self.out.size(view.offset)}]", view.source.dtype
        )

    def record(self, guard: Fail) -> int:
        assembler = self.module.assembler
        number = assembler.failing(guard)
        for register, fact in zip(assembler.failures[number].registers, guard.facts, strict=True):
            self.out.line(f"r[{register}] = {self.out.size(fact)};")
        return number
