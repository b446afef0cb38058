"""The loop IR as C. It decides nothing, and equal functions print alike."""

from __future__ import annotations

import numpy as np

from scanengine.graph.node import DType
from scanengine.graph.sizes import Atom, formulas_in
from scanengine.loopir import ir
from scanengine.loopir.walk import assigned_in, declared_by, free_in, sizes_of, statements_in
from scanengine.lowering.c_source import Writer, call, converted, from_memory, memory_type, number, value_type
from scanengine.lowering.views import Buffer, Literal, Variable
from scanengine.ops.elementwise import FLOAT16
from scanengine.perform import Status

NAME = "SE_FUNCTION"
"""Stands for the function's name, which the library that it goes in decides."""
_CLAUSES = {"sum": "+", "prod": "*", "max": "max", "min": "min"}
_INTRINSICS = {
    "position": "se_position",
    "round_to_half": "se_round_to_half",
    "minimum_of_chain": "SE_MINIMUM",
    "maximum_of_chain": "SE_MAXIMUM",
    "unfused": "SE_UNFUSED",
    "vector_power": "SE_VECTOR_POWER",
    "vector_float64": "se_vector_float64",
}


def as_c(function: ir.Function) -> str:
    """See Note [Calling compiled code] in ``work.pxi``."""
    return _Printer(function).text()


def _type(dtype: DType) -> str:
    return memory_type(dtype) if dtype == FLOAT16 else value_type(dtype)


class _Printer:
    def __init__(self, function: ir.Function) -> None:
        self._function, self._out = function, Writer()
        self._free = free_in(function)
        self._callees = {x: Variable() for x in self._free if isinstance(x, ir.Routine | ir.Function)}

    def text(self) -> str:
        function, out = self._function, self._out
        is_exported = function.convention is ir.Convention.SUBROUTINE
        parameters = [self._parameter(x) for x in (*function.given, *self._free)]
        parameters += ["i64 *record"] * (function.convention is ir.Convention.ENTRY)
        head = f"int {NAME}" if is_exported else f"SE_INLINE int {NAME}_body"
        with out.braces(f"{head}({', '.join(parameters) or 'void'})"):
            self._body()
        if not is_exported:
            self._unpack_record()
        return out.text()

    def _parameter(self, parameter: ir.Parameter) -> str:
        if isinstance(parameter, Buffer):
            return f"{memory_type(parameter.dtype)} *restrict {self._out.bind(parameter.address, 'b')}"
        if isinstance(parameter, Atom):
            return f"i64 {self._out.bind(parameter, 'n')}"
        return f"void *{self._out.bind(self._callees[parameter], 'callee')}"

    def _body(self) -> None:
        function, out = self._function, self._out
        out.line(f"int status = {Status.FINISHED:d};")
        if function.flushes_subnormals:
            out.line("SE_BEGIN_FLUSHING;")
        self._block(function.body)
        out.line("done:;")
        out.forget_formulas()
        self._block(function.epilogue)
        if function.flushes_subnormals:
            out.line("SE_END_FLUSHING;")
        for atom in assigned_in(function.body):
            if atom in self._free:
                out.line(f"record[{self._free.index(atom)}] = {out.name(atom)};")
        out.line("return status;")

    def _unpack_record(self) -> None:
        fields = [
            f"{'' if isinstance(x, Atom) else '(void *)'}record[{at}]" for at, x in enumerate(self._free)
        ]
        if self._function.convention is ir.Convention.TASK:
            with self._out.braces(f"void {NAME}(const i64 *record, int part, int parts)"):
                self._out.line(f"{NAME}_body({', '.join(['part', 'parts', *fields])});")
            return
        with self._out.braces(f"int {NAME}(i64 *record, i64 begin, i64 end, int part, int parts)"):
            self._out.line(
                f"return {NAME}_body({', '.join(['begin', 'end', 'part', 'parts', *fields, 'record'])});"
            )

    def _block(self, block: ir.Block) -> None:
        for statement in block:
            if isinstance(statement, ir.For):
                self._loop(statement)
            else:
                self._out.define(sizes_of(statement))
                self._statement(statement)

    def _statement(self, statement: ir.Statement) -> None:
        out = self._out
        match statement:
            case ir.Let(var, value):
                out.line(f"{_type(var.dtype)} {out.bind(var, 'v')} = {self._expr(value)};")
            case ir.Set(var, value):
                out.line(f"{out.name(var)} = {self._expr(value)};")
                out.forget_formulas([var])
            case ir.Alloc(buffer):
                aligned = "_Alignas(SE_VECTOR_BYTES) " * (buffer.count != 1)
                out.line(
                    f"{aligned}{memory_type(buffer.dtype)} {out.bind(buffer.address, 'b')}[{buffer.count}];"
                )
            case ir.Store(buffer, index, value):
                out.line(f"{out.pointer(buffer)}[{out.size(index)}] = {self._expr(value)};")
            case ir.If(condition, body):
                with out.braces(f"if ({out.size(condition)})"):
                    self._block(body)
            case ir.Call(callee, arguments):
                self._call(callee, [self._argument(x) for x in arguments])
            case ir.Spawn(task, work, grain):
                fields = (x.size if isinstance(x, Atom) else x for x in free_in(task))
                packed = (self._argument(ir.Address(x, 0) if isinstance(x, Buffer) else x)[1] for x in fields)
                record = ("void *", f"(const i64[]){{{', '.join(f'(i64)({x})' for x in packed)}}}")
                head = self._argument(ir.Address(ir.REGISTERS, 0)), self._argument(task)
                self._call(ir.PARALLEL_FOR, [*head, record, *map(self._argument, (work, *grain))])
            case ir.Exit(status):
                out.line(f"status = {status:d};")
                out.line("goto done;")
            case _:
                raise AssertionError(f"a {type(statement).__name__} should have been outlined")

    def _loop(self, loop: ir.For) -> None:
        out, inside = self._out, list(statements_in([loop]))
        changing = {*assigned_in(loop.body), *(x for each in inside for x in declared_by(each))}
        out.forget_formulas(assigned_in(loop.body))
        formulas = formulas_in(size for each in inside for size in sizes_of(each))
        out.define(each.size for each in formulas if changing.isdisjoint(each.leaves))
        start, stop, counter = out.size(loop.start), out.size(loop.stop), out.bind(loop.counter, "at")
        if loop.is_vector:
            clauses = (f" reduction({_CLAUSES[kind]}:{out.name(total)})" for kind, total in loop.reductions)
            out.line("#pragma omp simd" + "".join(clauses))
        with out.braces(f"for (i64 {counter} = {start}; {counter} < {stop}; {counter}++)"):
            self._block(loop.body)
            if loop.until != 0:
                out.define([loop.until])
                out.line(f"if ({out.size(loop.until)}) break;")

    def _argument(self, argument: ir.Argument) -> tuple[str, str]:
        """Its type, and its value."""
        if isinstance(argument, ir.Address):
            return "void *", f"{self._out.pointer(argument.buffer)} + {self._out.size(argument.offset)}"
        if isinstance(argument, ir.Routine | ir.Function):
            return "void *", self._out.name(self._callees[argument])
        return "i64", self._out.size(argument)

    def _call(self, callee: ir.Routine | ir.Function, arguments: list[tuple[str, str]]) -> None:
        types, values = (", ".join(each[at] for each in arguments) for at in (0, 1))
        returns = "void" if isinstance(callee, ir.Routine) and callee.dtype is not None else "int"
        text = f"(({returns} (*)({types})){self._argument(callee)[1]})({values})"
        if returns == "void":
            self._out.line(f"{text};")
        else:
            failed = f"{text} != {Status.FINISHED:d}" if isinstance(callee, ir.Function) else text
            self._out.line(f"if ({failed}) {{ status = {Status.INTERRUPTED:d}; goto done; }}")

    def _expr(self, expr: ir.Expr) -> str:
        out = self._out
        match expr:
            case Literal(dtype, bits):
                return (
                    str(np.frombuffer(bits, "u2")[0])
                    if dtype == FLOAT16
                    else number(np.frombuffer(bits, dtype))
                )
            case ir.Index(size, dtype):
                return f"({value_type(dtype)}){out.size(size)}"
            case ir.Load(buffer, index):
                element = f"{out.pointer(buffer)}[{out.size(index)}]"
                return element if buffer.dtype == FLOAT16 else from_memory(element, buffer.dtype)
            case ir.SumOfLanes(buffer):
                return f"se_sum_{buffer.count}_{value_type(buffer.dtype)}({out.pointer(buffer)})"
            case ir.Apply():
                return self._applied(expr)
        return out.name(expr)

    def _applied(self, expr: ir.Apply) -> str:
        given = expr.operands[-1].dtype
        operands = [f"({self._expr(x)})" if isinstance(x, ir.Apply) else self._expr(x) for x in expr.operands]
        if expr.function in _INTRINSICS:
            return f"{_INTRINSICS[expr.function]}({', '.join(operands)})"
        if expr.function != "cast":
            return call(expr.function, given, *operands)
        if FLOAT16 in (given, expr.dtype):
            return f"se_{'from' if given == FLOAT16 else 'to'}_half({operands[0]})"
        return converted(operands[0], given, expr.dtype)
