"""The loop IR as text, for dumps and tests."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from scanengine.graph.sizes import Atom, Formula, Size, spell
from scanengine.loopir import ir
from scanengine.loopir.walk import free_in, functions_in
from scanengine.lowering.views import Buffer, Literal


def as_text(function: ir.Function) -> str:
    """`function`, and after it those that it calls."""
    printer = _Printer()
    return "\n".join(line for each in functions_in(function) for line in printer.function(each)) + "\n"


class _Printer:
    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._counts: Counter[str] = Counter()

    def _name(self, thing: object, prefix: str) -> str:
        if thing not in self._names:
            self._names[thing] = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
        return self._names[thing]

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Formula):
            return f"{atom.kind}({', '.join(map(self._size, atom.arguments))})"
        return self._name(atom, "v" if isinstance(atom, ir.Var) else "n")

    def _size(self, size: Size) -> str:
        return spell(size, self._atom)

    def _declared(self, thing: ir.Parameter) -> str:
        if isinstance(thing, Buffer):
            return f"{self._name(thing, 'b')}: {thing.dtype}[{', '.join(map(self._size, thing.shape))}]"
        return self._atom(thing) if isinstance(thing, Atom) else self._argument(thing)

    def _argument(self, argument: ir.Argument) -> str:
        match argument:
            case ir.Address(buffer, offset):
                return f"&{self._name(buffer, 'b')}[{self._size(offset)}]"
            case ir.Routine(name, _, constants):
                return name + (f"<{', '.join(map(str, constants))}>" if constants else "")
            case ir.Function():
                return self._name(argument, "f")
        return self._size(argument)

    def _expr(self, expr: ir.Expr) -> str:
        match expr:
            case Literal(dtype, bits):
                return str(np.frombuffer(bits, dtype)[0])
            case ir.Index(size):
                return self._size(size)
            case ir.Load(buffer, index, lanes):
                return f"{self._name(buffer, 'b')}[{self._size(index)}{f', {lanes} lanes' * (lanes > 1)}]"
            case ir.Zeros(_, lanes):
                return f"zeros({lanes})"
            case ir.Apply(function, dtype, operands):
                return f"{dtype if function == 'cast' else function}({', '.join(map(self._expr, operands))})"
        return self._atom(expr)

    def function(self, function: ir.Function) -> Iterator[str]:
        name, kind = self._name(function, "f"), function.convention.name.lower()
        if function.convention is ir.Convention.ENTRY:
            self._names.update(zip(function.given, ("begin", "end", "part", "parts"), strict=True))
        elif function.convention is ir.Convention.KERNEL:
            self._names.update(zip(function.given, ("block", "thread"), strict=True))
        yield f"{kind} {name}({', '.join(map(self._declared, [*function.given, *free_in(function)]))}):"
        yield from self._block(function.body, "  ")
        if function.epilogue:
            yield "finally:"
            yield from self._block(function.epilogue, "  ")

    def _block(self, block: ir.Block, indent: str) -> Iterator[str]:
        for statement in block:
            yield indent + self._line(statement)
            if isinstance(statement, ir.For | ir.Parallel | ir.If | ir.Group):
                yield from self._block(statement.body, indent + "  ")

    def _line(self, statement: ir.Statement) -> str:
        match statement:
            case ir.Let(var, value):
                return f"{self._atom(var)} = {self._expr(value)}"
            case ir.Set(var, value):
                return f"{self._atom(var)} <- {self._expr(value)}"
            case ir.Alloc(buffer, is_shared):
                return f"alloc {'shared ' * is_shared}{self._declared(buffer)}"
            case ir.Store(buffer, index, value, is_atomic):
                target = self._expr(ir.Load(buffer, index, ir.lanes_of(value)))
                return f"{target} {'+=' if is_atomic else '<-'} {self._expr(value)}"
            case ir.For(counter, start, stop, _, is_vector, reductions, until, unroll):
                head = f"for {self._name(counter, 'i')} in {self._size(start)} .. {self._size(stop)}"
                notes = [f"{kind} {self._atom(total)}" for kind, total in reductions]
                notes += [f"until {self._size(until)}"] * (until != 0)
                notes += [f"unroll {unroll}"] * (unroll > 1)
                return "vector " * is_vector + ", ".join([head, *notes]) + ":"
            case ir.Parallel(part, parts):
                return f"parallel {self._atom(part)} of {self._atom(parts)}:"
            case ir.If(condition):
                return f"if {self._size(condition)}:"
            case ir.Group():
                return "group:"
            case ir.Call(callee, arguments):
                return f"{self._argument(callee)}({', '.join(map(self._argument, arguments))})"
            case ir.Spawn(task, work):
                return f"spawn {self._argument(task)}, work {self._size(work)}"
            case ir.Exit(status):
                return f"exit {status:d}"
