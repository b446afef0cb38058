"""What C and CUDA print alike. A printer decides nothing, and equal functions print alike."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from scanengine.graph.dtypes import BOOL, INDEX, STORAGE_ONLY
from scanengine.graph.sizes import formulas_in
from scanengine.loopir import ir
from scanengine.loopir.walk import assigned_in, declared_by, sizes_of, statements_in
from scanengine.lowering.c_source import Writer, call, converted, memory_type, number, value_type
from scanengine.lowering.views import Literal


class CPrinter(ABC):
    def __init__(self, out: Writer, intrinsics: Mapping[str, str]) -> None:
        """`intrinsics` gives the name in the device's prelude of each one that it has."""
        self.out = out
        self._intrinsics = {"position": "se_position", "round_to_half": "SE_ROUND_TO_HALF", **intrinsics}

    @abstractmethod
    def own_statement(self, statement: ir.Statement) -> None:
        """An allocation, a call or an exit."""

    @abstractmethod
    def pragma(self, loop: ir.For) -> str | None: ...

    def block(self, block: ir.Block) -> None:
        for statement in block:
            if isinstance(statement, ir.For):
                self._loop(statement)
            else:
                self.out.define(sizes_of(statement))
                self._statement(statement)

    def _statement(self, statement: ir.Statement) -> None:
        out = self.out
        match statement:
            case ir.Let(var, value):
                out.line(f"{self._type(var)} {out.bind(var, 'v')} = {self.expr(value)};")
            case ir.Set(var, value):
                out.line(f"{out.name(var)} = {self.expr(value)};")
                out.forget_formulas([var])
            case ir.Store(buffer, index, value, False):
                out.line(f"{self._element(ir.Load(buffer, index, ir.lanes_of(value)))} = {self.expr(value)};")
            case ir.If(condition, body):
                with out.braces(f"if ({out.size(condition)})"):
                    self.block(body)
            case _:
                self.own_statement(statement)

    def _type(self, var: ir.Var) -> str:
        if var.dtype == INDEX:
            return self.out.type_of(var)
        return memory_type(var.dtype) if var.dtype in STORAGE_ONLY else _vector_type(var)

    def _element(self, access: ir.Load) -> str:
        first = self.out.element(access.buffer, access.index)
        return first if access.lanes == 1 else f"(*({_vector_type(access)} *)&{first})"

    def _loop(self, loop: ir.For) -> None:
        out, inside = self.out, list(statements_in([loop]))
        changing = {*assigned_in(loop.body), *(x for each in inside for x in declared_by(each))}
        out.forget_formulas(assigned_in(loop.body))
        formulas = formulas_in(size for each in inside for size in sizes_of(each))
        out.define(each.size for each in formulas if changing.isdisjoint(each.leaves))
        start, stop, counter = out.size(loop.start), out.size(loop.stop), out.bind(loop.counter, "at")
        if pragma := self.pragma(loop):
            out.line(f"#pragma {pragma}")
        head = f"for ({self._type(loop.counter)} {counter} = {start}; {counter} < {stop}; {counter}++)"
        with out.braces(head + (f" /* {loop.steps} step(s) */" if loop.steps else "")):
            self.block(loop.body)
            if loop.until != 0:
                out.define([loop.until])
                out.line(f"if ({out.size(loop.until)}) break;")

    def expr(self, expr: ir.Expr) -> str:
        out = self.out
        match expr:
            case Literal(dtype, bits):
                return (
                    str(np.frombuffer(bits, "u2")[0])
                    if dtype in STORAGE_ONLY
                    else number(np.frombuffer(bits, dtype))
                )
            case ir.Index(size, dtype):
                return f"({value_type(dtype)}){out.size(size)}"
            case ir.Load():
                return f"({self._element(expr)} != 0)" if expr.dtype == BOOL else self._element(expr)
            case ir.Zeros():
                return f"({_vector_type(expr)}){{0}}"
            case ir.Apply("sum_of_lanes", _, (vector,)):
                return f"se_sum_{_vector_type(vector)}({self.expr(vector)})"
            case ir.Apply():
                return self._applied(expr)
        return out.name(expr)

    def _applied(self, expr: ir.Apply) -> str:
        given = expr.operands[-1].dtype
        operands = [f"({self.expr(x)})" if isinstance(x, ir.Apply) else self.expr(x) for x in expr.operands]
        if expr.function in self._intrinsics:
            return f"{self._intrinsics[expr.function]}({', '.join(operands)})"
        if expr.function != "cast":
            return call(expr.function, given, *operands)
        return converted(operands[0], given, expr.dtype)


def _vector_type(expr: ir.Expr) -> str:
    lanes = ir.lanes_of(expr)
    return value_type(expr.dtype) + f"x{lanes}" * (lanes > 1)
