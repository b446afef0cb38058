"""A loop's steps as source: the part that C and CUDA share.

The code advances from step ``begin`` to ``end``. If it ends sooner it sets ``status``: to ``STOPPED``,
or to the number of a guard, in which case it also goes to the label ``done``.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from scanengine.graph.sizes import Atom
from scanengine.lowering.c_source import Writer
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.program import Assign, Fail, If, Loop, Product, Read, Statement, sizes_of
from scanengine.lowering.views import Variable
from scanengine.perform import Status


class StepWriter(ABC):
    def __init__(self, out: Writer, loop: Loop) -> None:
        self.out = out
        self.loop = loop

    @abstractmethod
    def work(self, statement: Kernel | Product) -> None: ...

    @abstractmethod
    def read(self, statement: Read) -> str:
        """The expression for the scalar."""

    @abstractmethod
    def record(self, guard: Fail) -> int:
        """Put the guard's facts where the host will find them, and return its number."""

    def assign(self, variable: Atom, expression: str) -> None:
        self.out.line(f"{self.out.name(variable)} = {expression};")

    def begin_step(self) -> None:  # noqa: B027
        """Called once the counter has its value."""

    def steps(self) -> None:
        out, loop, done = self.out, self.loop, Variable()
        step = out.bind(done, "step")
        with out.braces(f"for (i64 {step} = begin; {step} < end; {step}++)"):
            position = out.size(loop.position(done.size))
            out.line(f"const i64 {out.bind(loop.counter)} = {position};")
            self.begin_step()
            self.statements(loop.body)
            if loop.stop != 0:
                out.define([loop.stop])
                out.line(f"if ({out.size(loop.stop)}) {{ status = {Status.STOPPED:d}; break; }}")

    def statements(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            self.statement(statement)

    def statement(self, statement: Statement) -> None:
        out = self.out
        if isinstance(statement, Kernel | Product):
            self.work(statement)
            return
        with out.braces():
            out.define(sizes_of(statement))
            match statement:
                case Assign(variable, value):
                    self.assign(variable, out.size(value))
                case Read(variable):
                    self.assign(variable, self.read(statement))
                case If(condition, body):
                    with out.braces(f"if ({out.size(condition)})"):
                        self.statements(body)
                case Fail():
                    out.line(f"status = {self.record(statement)};")
                    out.line("goto done;")
