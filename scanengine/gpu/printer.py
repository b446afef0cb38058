"""The loop IR as CUDA C."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from scanengine.graph.sizes import (
    Atom,
    Formula,
    Monomial,
    Polynomial,
    Size,
    at_most,
    bounds,
    product,
    spell,
    terms_of,
    total,
)
from scanengine.loopir import ir
from scanengine.loopir.c_printer import CPrinter
from scanengine.loopir.walk import free_in, statements_in
from scanengine.lowering.c_source import Writer, memory_type
from scanengine.lowering.overflow import may_overflow
from scanengine.lowering.views import Buffer

_ALIGNMENT = 16
_INT32_MAX = 2**31 - 1


class Source(NamedTuple):
    text: str
    """A kernel's parameter list and body."""
    arguments: Sequence[Atom]
    shared_bytes: int


def as_cuda(function: ir.Function) -> Source:
    return _CudaPrinter(function).source()


def padded_bytes(buffer: Buffer) -> int:
    """What `buffer` takes of shared memory."""
    assert isinstance(buffer.count, int)
    return -(-buffer.count * buffer.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _magnitude(size: Size) -> float:
    return max(map(abs, bounds(size)))


class _Writer(Writer):
    """Computes in 32 bits wherever the bounds of the atoms allow it: a GPU needs two to four instructions
    for an operation on 64."""

    def __init__(self) -> None:
        super().__init__()
        self._narrow: set[Atom] = set()
        self.unrolled: set[Atom] = set()
        """The counters that will be constants."""

    def type_of(self, atom: Atom) -> str:
        if _magnitude(atom.size) >= _INT32_MAX:
            return "i64"
        self._narrow.add(atom)
        return "int"

    def formula(self, formula: Formula) -> str:
        match formula.kind, formula.arguments:
            case "floor_divide", (a, int(b)) if b > 0 and b & (b - 1) == 0:
                return f"{self.size(a)} >> {b.bit_length() - 1}"
            case "floor_divide", (a, b) if at_most(0, a) and at_most(1, b):
                kind = "u32" if max(_magnitude(a), _magnitude(b)) < _INT32_MAX else "u64"
                return f"({kind}){self.size(a)} / ({kind}){self.size(b)}"
        return super().formula(formula)

    def _parts(self, size: Size) -> list[str]:
        """The terms that need 64 bits, and then the sum of the others."""
        if may_overflow(size):
            return [super().size(size)]
        wide: list[tuple[Monomial, int]] = []
        narrow: list[Size] = []
        room: float = _INT32_MAX
        for monomial, factor in terms_of(size):
            term = Polynomial(((monomial, factor),)) if monomial else factor
            if self._narrow.issuperset(monomial) and _magnitude(term) <= room:
                narrow.append(term)
                room -= _magnitude(term)
            else:
                wide.append((monomial, factor))
        parts = [spell(Polynomial(tuple(wide)), self._widened)] if wide else []
        parts += [spell(total(narrow), self.name)] if narrow else []
        return [text if text.isalnum() else f"({text})" for text in parts]

    def _widened(self, atom: Atom) -> str:
        return "(i64)" * (atom in self._narrow) + self.name(atom)

    def size(self, size: Size) -> str:
        parts = self._parts(size)
        return parts[0] if len(parts) == 1 else f"({' + '.join(parts)})"

    def element(self, buffer: Buffer, index: Size) -> str:
        """The terms that will be constants are added last, so that they become the instruction's offset."""
        varying = total(
            factor * product(atom.size for atom in monomial)
            for monomial, factor in terms_of(index)
            if not self.unrolled.issuperset(monomial)
        )
        if varying in (0, index) or may_overflow(index):
            return super().element(buffer, index)
        return f"({self.pointer(buffer)} + {self.size(varying)})[{self.size(index - varying)}]"


class _CudaPrinter(CPrinter):
    def __init__(self, function: ir.Function) -> None:
        super().__init__(writer := _Writer(), {"shuffle_xor": "se_shuffle_xor"})
        self._function = function
        self._shared_bytes = 0
        loops = (each for each in statements_in(function.body) if isinstance(each, ir.For))
        writer.unrolled = {each.counter for each in loops if each.stop - each.start == each.unroll}

    def source(self) -> Source:
        function, out = self._function, self.out
        statements = list(statements_in([*function.body, *function.epilogue]))
        written = {each.buffer for each in statements if isinstance(each, ir.Store)}
        calls = (each for each in statements if isinstance(each, ir.Call))
        written |= {x.buffer for each in calls for x in each.arguments if isinstance(x, ir.Address)}
        free = [x for x in free_in(function) if isinstance(x, Atom | Buffer)]
        with out.braces(f"({', '.join(self._parameter(x, x in written) for x in free)})"):
            for var, value in zip(function.given, ("blockIdx.x", "threadIdx.x"), strict=True):
                out.line(f"const {out.type_of(var)} {out.bind(var, 'v')} = {value};")
                out.line(f"__builtin_assume({value} <= {var.bounds[1]});")
            with out.braces():
                self.block(function.body)
            out.line("done:;")
            self.block(function.epilogue)
        return Source(
            out.text(), [x.address if isinstance(x, Buffer) else x for x in free], self._shared_bytes
        )

    def _parameter(self, parameter: Atom | Buffer, is_written: bool) -> str:
        """What another thread may write must not be ``__restrict__``, or a load could pass a barrier."""
        if isinstance(parameter, Atom):
            return f"i64 {self.out.bind(parameter, 'n')}"
        kind, name = memory_type(parameter.dtype), self.out.bind(parameter.address, "b")
        return f"{kind} *{name}" if is_written else f"const {kind} *__restrict__ {name}"

    def pragma(self, loop: ir.For) -> str:
        return f"unroll {loop.unroll}"

    def own_statement(self, statement: ir.Statement) -> None:
        out = self.out
        match statement:
            case ir.Alloc(buffer, True):
                kind, name = memory_type(buffer.dtype), out.bind(buffer.address, "shared")
                out.line(f"{kind} *const {name} = ({kind} *)(se_shared + {self._shared_bytes});")
                self._shared_bytes += padded_bytes(buffer)
            case ir.Alloc(buffer):
                name = out.bind(buffer.address, "own")
                out.line(f"alignas({_ALIGNMENT}) {memory_type(buffer.dtype)} {name}[{buffer.count}] = {{}};")
            case ir.Store(buffer, index, value):
                out.line(f"atomicAdd(&{out.element(buffer, index)}, {self.expr(value)});")
            case ir.Call(ir.Routine(name, _, constants), arguments):
                template = f"<{', '.join(map(str, constants))}>" if constants else ""
                out.line(f"se_{name}{template}({', '.join(map(self._argument, arguments))});")
            case ir.Exit():
                out.line("goto done;")
            case _:
                raise AssertionError(f"a GPU has no {type(statement).__name__}")

    def _argument(self, argument: ir.Argument) -> str:
        assert not isinstance(argument, ir.Routine | ir.Function)
        return (
            f"&{self.out.element(*argument)}" if isinstance(argument, ir.Address) else self.out.size(argument)
        )
