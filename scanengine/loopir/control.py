"""A program's variables, branches and guards in the loop IR. They are lowered alike for every device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from scanengine.graph.dtypes import INDEX
from scanengine.graph.sizes import Atom, Size
from scanengine.loopir import ir
from scanengine.loopir.builder import Builder, cast
from scanengine.loopir.walk import Copier
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.program import Assign, Fail, If, Loop, MatmulCall, Pack, Read, Statement


class Lowering(ABC):
    def __init__(self) -> None:
        self.out = Builder()

    @abstractmethod
    def work(self, work: Kernel | MatmulCall | Pack) -> None: ...

    @abstractmethod
    def loop(self, loop: Loop) -> None: ...

    @abstractmethod
    def fail(self, guard: Fail) -> None:
        """Put the guard's facts where the host will find them, and exit with its number."""

    def statement(self, statement: Statement) -> None:
        match statement:
            case Kernel() | MatmulCall() | Pack():
                self.work(statement)
            case Assign(variable, value):
                self.out.emit(ir.Set(variable, ir.Index(value)))
            case Read(variable, view):
                self.out.emit(ir.Set(variable, cast(ir.Load(view.buffer, view.offset), INDEX)))
            case If(condition, body):
                with self.out.only_if(condition):
                    for each in body:
                        self.statement(each)
            case Fail():
                self.fail(statement)
            case Loop():
                self.loop(statement)
            case _:
                raise AssertionError(f"{type(statement).__name__} is for the executor")

    @contextmanager
    def substituting(self, atoms: Mapping[Atom, Size]) -> Iterator[None]:
        """What is emitted meanwhile gets sizes in place of `atoms`."""
        outer, self.out = self.out, Builder()
        yield
        body, self.out = self.out.finish(), outer
        for each in Copier(atoms).block(body):
            outer.emit(each)
