"""From statements to the instructions of ``perform.pyx``.

Sizes, counters and addresses all live in one file of int64 registers, constants too. This
module handles what is the same on every device. A subclass says how its device does the work.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from scanengine.executor import records
from scanengine.graph.origin import Origin
from scanengine.graph.sizes import Atom, Formula, Size, definition, formulas_in
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.overflow import INT64_MAX, int64_terms, may_cancel
from scanengine.lowering.program import (
    AllreduceCall,
    Assign,
    Fail,
    If,
    Loop,
    MatmulCall,
    Pack,
    Read,
    Reserve,
    Statement,
)
from scanengine.lowering.views import Buffer, Role, Variable
from scanengine.perform import RESERVED_REGISTERS, Opcode

ARITHMETIC = {
    "min": Opcode.MIN,
    "max": Opcode.MAX,
    "floor_divide": Opcode.FLOOR_DIVIDE,
    "less": Opcode.LESS,
    "differ": Opcode.DIFFER,
    "select": Opcode.SELECT,
}


class Instruction(NamedTuple):
    """What the fields mean for each opcode is told in ``instructions.pxi``."""

    opcode: int
    target: int = 0
    a: int = 0
    b: int = 0
    c: int = 0


class Failing(NamedTuple):
    statement: Fail
    registers: Sequence[int]
    """Where its facts are put."""


class Assembler(ABC):
    def __init__(self, slots: Mapping[Buffer, int], *, profile: bool) -> None:
        self.code: list[Instruction] = []
        self.registers = [0] * RESERVED_REGISTERS
        """The value that each starts with."""
        self.atoms: dict[Atom, int] = {}
        self.failures: list[Failing] = []
        self.reserved: list[Buffer] = []
        self.timed: list[Sequence[Origin]] = []
        self.mirrors: dict[Buffer, Variable] = {}
        """For inputs that sizes are read from: the address of a copy on the host, or 0."""
        self._slots = slots
        self.profile = profile
        self._constants: dict[int, int] = {}
        self._computed: dict[Atom, int] = {}

    @abstractmethod
    def work(self, statement: Kernel | MatmulCall | Pack) -> None:
        """Emit the instructions that have the device do `statement`."""

    # Registers.

    def new_registers(self, count: int = 1) -> int:
        """The first of `count` adjacent registers."""
        self.registers += [0] * count
        return len(self.registers) - count

    def register(self, atom: Atom) -> int:
        if atom not in self.atoms:
            self.atoms[atom] = self.new_registers()
        return self.atoms[atom]

    def constant(self, number: int) -> int:
        if number not in self._constants:
            self._constants[number] = self.new_registers()
            self.registers[-1] = number
        return self._constants[number]

    def emit(self, opcode: int, target: int = 0, a: int = 0, b: int = 0, c: int = 0) -> int:
        self.code.append(Instruction(opcode, target, a, b, c))
        return target

    def _operate(self, opcode: int, *operands: int) -> int:
        return self.emit(opcode, self.new_registers(), *operands)

    def size(self, size: Size) -> int:
        """Emit the arithmetic for `size`, and return the register that then holds it."""
        for formula in formulas_in([size], skip=self._computed.__contains__):
            self._computed[formula] = self._formula(formula)
        terms = [[*map(self._factor, term)] for term in int64_terms(size)]
        if may_cancel(size):
            words = [word for term in terms for word in (len(term), *term)]
            return self._operate(Opcode.POLYNOMIAL, self.record(records.Terms(words)))
        products = [functools.reduce(functools.partial(self._operate, Opcode.MULTIPLY), x) for x in terms]
        return functools.reduce(functools.partial(self._operate, Opcode.ADD), products)

    def _factor(self, x: Atom | int) -> int:
        if isinstance(x, int):
            return self.constant(x)
        return self._computed[x] if isinstance(x, Formula) else self.register(x)

    def _formula(self, formula: Formula) -> int:
        if (simpler := definition(formula)) is not None:
            return self.size(simpler)
        return self._operate(ARITHMETIC[formula.kind], *map(self.size, formula.arguments))

    def move(self, target: int, size: Size) -> None:
        self.emit(Opcode.ADD, target, self.size(size), self.constant(0))

    def record(self, record: tuple[Any, ...]) -> int:
        """Put one of `records` in registers. Returns the first."""
        return self.adjacent(records.words_of(record))

    def adjacent(self, sizes: Iterable[Size]) -> int:
        """Put `sizes` in adjacent registers. Returns the first."""
        sizes = list(sizes)
        first = self.new_registers(len(sizes))
        for register, size in enumerate(sizes, first):
            if isinstance(size, int):
                self.registers[register] = min(size, INT64_MAX)
            else:
                self.move(register, size)
        return first

    # Statements.

    def statements(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            self._computed = {}  # a statement may assign what a formula reads
            self.statement(statement)
        self._computed = {}

    def statement(self, statement: Statement) -> None:
        match statement:
            case Assign(variable, value):
                self.move(self.register(variable), value)
            case Reserve(buffer, keeps):
                self.reserved.append(buffer)
                nbytes = self.size(buffer.count * buffer.dtype.itemsize)
                request = self.record(records.Request(self._slots[buffer], keeps, len(self.reserved) - 1))
                self.emit(Opcode.RESERVE, self.register(buffer.address), nbytes, request)
            case Read():
                self._read(statement)
            case AllreduceCall(view, origin):
                vector = records.Allreduce(view.address, view.shape[0], view.source.dtype.itemsize)
                self.emit(Opcode.ALLREDUCE, 0, self.record(vector))
                self._tick([origin])
            case Fail():
                failing = self.failing(statement)
                for register, fact in zip(self.failures[failing].registers, statement.facts, strict=True):
                    self.move(register, fact)
                self.emit(Opcode.FAIL, failing)
            case If(condition, body):
                with self._only_if(self.size(condition)):
                    self.statements(body)
            case Loop():
                self.loop(statement)
            case _:
                self.work(statement)
                self._tick(statement.origins if isinstance(statement, Kernel) else [statement.origin])

    def failing(self, statement: Fail) -> int:
        first = self.new_registers(len(statement.facts))
        self.failures.append(Failing(statement, range(first, first + len(statement.facts))))
        return len(self.failures) - 1

    def _tick(self, origins: Sequence[Origin]) -> None:
        if self.profile:
            self.timed.append(origins)
            self.emit(Opcode.TICK, len(self.timed) - 1)

    def _read(self, statement: Read) -> None:
        view = statement.view
        dtype = view.source.dtype
        mirror = (
            self.mirrors.setdefault(view.buffer, Variable()).size if view.buffer.role is Role.INPUT else 0
        )
        offset = view.offset * dtype.itemsize
        place = records.Place(view.buffer.address.size, mirror, offset, dtype.itemsize, ord(dtype.kind))
        self.emit(Opcode.READ, self.register(statement.variable), self.record(place))

    @contextmanager
    def _only_if(self, condition: int) -> Iterator[None]:
        jump = len(self.code)
        self.emit(Opcode.JUMP_UNLESS, 0, condition)
        yield
        self.code[jump] = self.code[jump]._replace(target=len(self.code))

    def loop(self, loop: Loop) -> None:
        """The general form: the executor itself goes around, one step at a time."""
        done, count = Variable(), Variable()
        self.statements([Assign(done, 0), Assign(count, loop.count)])
        top = len(self.code)
        with self._only_if(self._operate(Opcode.LESS, self.register(done), self.register(count))):
            position = replace(loop, count=count.size).position(done.size)
            self.statements([Assign(loop.counter, position), *loop.body, Assign(done, done.size + 1)])
            self.emit(Opcode.REPEAT_UNLESS, top, self.size(loop.stop))
