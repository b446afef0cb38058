"""The loop IR as C for the CPU."""

from __future__ import annotations

from scanengine.graph.sizes import Atom
from scanengine.loopir import ir
from scanengine.loopir.c_printer import CPrinter
from scanengine.loopir.walk import assigned_in, free_in
from scanengine.lowering.c_source import Writer, memory_type
from scanengine.lowering.views import Buffer, Variable
from scanengine.perform import Status

NAME = "SE_FUNCTION"
"""Stands for the function's name, which the library that it goes in decides."""
_CLAUSES = {"sum": "+", "prod": "*", "max": "max", "min": "min"}
_INTRINSICS = {
    "minimum_of_chain": "SE_MINIMUM",
    "maximum_of_chain": "SE_MAXIMUM",
    "unfused": "SE_UNFUSED",
    "vector_power": "SE_VECTOR_POWER",
    "vector_float64": "se_vector_float64",
}


def as_c(function: ir.Function) -> str:
    """See Note [Calling compiled code] in ``work.pxi``."""
    return _Printer(function).text()


class _Printer(CPrinter):
    def __init__(self, function: ir.Function) -> None:
        super().__init__(Writer(), _INTRINSICS)
        self._function = function
        self._free = free_in(function)
        self._callees = {x: Variable() for x in self._free if isinstance(x, ir.Routine | ir.Function)}

    def text(self) -> str:
        function, out = self._function, self.out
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
            return f"{memory_type(parameter.dtype)} *restrict {self.out.bind(parameter.address, 'b')}"
        if isinstance(parameter, Atom):
            return f"i64 {self.out.bind(parameter, 'n')}"
        return f"void *{self.out.bind(self._callees[parameter], 'callee')}"

    def _body(self) -> None:
        function, out = self._function, self.out
        out.line(f"int status = {Status.FINISHED:d};")
        if function.flushes_subnormals:
            out.line("SE_BEGIN_FLUSHING;")
        self.block(function.body)
        out.line("done:;")
        out.forget_formulas()
        self.block(function.epilogue)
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
            with self.out.braces(f"void {NAME}(const i64 *record, int part, int parts)"):
                self.out.line(f"{NAME}_body({', '.join(['part', 'parts', *fields])});")
            return
        with self.out.braces(f"int {NAME}(i64 *record, i64 begin, i64 end, int part, int parts)"):
            self.out.line(
                f"return {NAME}_body({', '.join(['begin', 'end', 'part', 'parts', *fields, 'record'])});"
            )

    def own_statement(self, statement: ir.Statement) -> None:
        out = self.out
        match statement:
            case ir.Alloc(buffer):
                aligned = "_Alignas(SE_VECTOR_BYTES) " * (buffer.count != 1)
                out.line(
                    f"{aligned}{memory_type(buffer.dtype)} {out.bind(buffer.address, 'b')}[{buffer.count}];"
                )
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

    def pragma(self, loop: ir.For) -> str | None:
        clauses = (f" reduction({_CLAUSES[kind]}:{self.out.name(total)})" for kind, total in loop.reductions)
        return "omp simd" + "".join(clauses) if loop.is_vector else None

    def _argument(self, argument: ir.Argument) -> tuple[str, str]:
        """Its type, and its value."""
        if isinstance(argument, ir.Address):
            return "void *", f"{self.out.pointer(argument.buffer)} + {self.out.size(argument.offset)}"
        if isinstance(argument, ir.Routine | ir.Function):
            return "void *", self.out.name(self._callees[argument])
        return "i64", self.out.size(argument)

    def _call(self, callee: ir.Routine | ir.Function, arguments: list[tuple[str, str]]) -> None:
        types, values = (", ".join(each[at] for each in arguments) for at in (0, 1))
        returns = "void" if isinstance(callee, ir.Routine) and callee.dtype is not None else "int"
        text = f"(({returns} (*)({types})){self._argument(callee)[1]})({values})"
        if returns == "void":
            self.out.line(f"{text};")
        else:
            failed = f"{text} != {Status.FINISHED:d}" if isinstance(callee, ir.Function) else text
            self.out.line(f"if ({failed}) {{ status = {Status.INTERRUPTED:d}; goto done; }}")
