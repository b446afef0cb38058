"""Traversing and rebuilding the loop IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from scanengine.graph.sizes import Atom, Size, Substitution, leaves
from scanengine.loopir.ir import (
    PARALLEL_FOR,
    REGISTERS,
    Address,
    Alloc,
    Apply,
    Argument,
    Block,
    Call,
    Expr,
    For,
    Function,
    Group,
    If,
    Index,
    Let,
    Load,
    Parallel,
    Parameter,
    Reduction,
    Routine,
    Set,
    Spawn,
    Statement,
    Store,
    Var,
)
from scanengine.lowering.kernel import cost_of_function
from scanengine.lowering.views import Buffer

_LOOP_COST = 12


def statements_in(block: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, at any depth, in the order written."""
    for statement in block:
        yield statement
        if isinstance(statement, For | Parallel | If | Group):
            yield from statements_in(statement.body)


def expressions_of(statement: Statement) -> Iterator[Expr]:
    """The expressions of `statement` itself, at any depth, its body aside."""
    pending = [statement.value] if isinstance(statement, Let | Set | Store) else []
    while pending:
        yield (expr := pending.pop())
        if isinstance(expr, Apply):
            pending += expr.operands[::-1]


def sizes_of(statement: Statement) -> list[Size]:
    """The sizes that `statement` reads itself, its body aside."""
    match statement:
        case For():
            return [statement.start, statement.stop, statement.until]
        case If():
            return [statement.condition]
        case Parallel() | Spawn():
            return [statement.work]
        case Call(_, arguments):
            values = (x for x in arguments if not isinstance(x, Routine | Function))
            return [x.offset if isinstance(x, Address) else x for x in values]
    read = (x for x in expressions_of(statement) if isinstance(x, Index | Load))
    written = [statement.index] if isinstance(statement, Store) else []
    return [*written, *(x.size if isinstance(x, Index) else x.index for x in read)]


def uses_of(statement: Statement) -> list[Parameter]:
    """All that `statement` itself names, other than to declare it."""
    found: list[Parameter] = [*leaves(sizes_of(statement))]
    for expr in expressions_of(statement):
        found += [expr] if isinstance(expr, Var) else [expr.buffer] if isinstance(expr, Load) else []
    match statement:
        case Set(var):
            found.append(var)
        case Store(buffer):
            found.append(buffer)
        case Call(callee, arguments):
            found += [callee, *(x for x in arguments if isinstance(x, Routine | Function))]
            found += [x.buffer for x in arguments if isinstance(x, Address)]
        case Spawn(task):
            found += [PARALLEL_FOR, REGISTERS, task, *free_in(task)]
    return found


def declared_by(statement: Statement) -> tuple[Var | Buffer, ...]:
    match statement:
        case Let(var) | For(var):
            return (var,)
        case Parallel(part, parts):
            return (part, parts)
        case Alloc(buffer):
            return (buffer,)
    return ()


def free_in(function: Function) -> list[Parameter]:
    """The parameters of `function` other than those `given`, in the order that it first uses them."""
    statements = list(statements_in([*function.body, *function.epilogue]))
    declared = {*function.given, *(x for statement in statements for x in declared_by(statement))}
    return list(dict.fromkeys(x for statement in statements for x in uses_of(statement) if x not in declared))


def functions_in(function: Function) -> list[Function]:
    """`function`, and all that it calls at any depth. Their addresses are among its parameters."""
    return [function, *(x for x in free_in(function) if isinstance(x, Function))]


def cost_of(block: Block) -> int:
    """A rough measure of the C compiler's time. It makes several versions of a vector loop."""
    cost = 0
    for statement in block:
        applied = (x.function for x in expressions_of(statement) if isinstance(x, Apply))
        cost += isinstance(statement, Store | Call) + sum(map(cost_of_function, applied))
        if isinstance(statement, For):
            cost += _LOOP_COST + cost_of(statement.body) * (3 if statement.is_vector else 1)
        elif isinstance(statement, If | Group):
            cost += cost_of(statement.body)
    return cost


def assigned_in(block: Iterable[Statement]) -> list[Atom]:
    return list(dict.fromkeys(each.var for each in statements_in(block) if isinstance(each, Set)))


def rewrite(block: Block, rule: Callable[[Statement], Iterable[Statement] | None]) -> Block:
    """Apply `rule` to each statement, inner ones first. It returns the replacement, or None."""
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, For | Parallel | If | Group):
            statement = replace(statement, body=rewrite(statement.body, rule))
        replacement = rule(statement)
        result += [statement] if replacement is None else replacement
    return tuple(result)


class Copier:
    """Copies statements, with sizes in place of some atoms and other buffers in place of some.

    `offsets` are taken off the indices into their buffers. What the statements declare is declared
    anew, so a copy can stand beside its original.
    """

    def __init__(
        self,
        atoms: Mapping[Atom, Size],
        buffers: Mapping[Buffer, Buffer] | None = None,
        offsets: Mapping[Buffer, Size] | None = None,
    ) -> None:
        self._vars: dict[Atom, Var] = {}
        self._buffers = dict(buffers or {})
        self._offsets = offsets or {}
        self.size = Substitution(atoms, lambda atom: self._vars.get(atom, atom).size)

    def block(self, block: Block) -> Block:
        return tuple(map(self._statement, block))

    def _declare(self, var: Var) -> Var:
        return self._vars.setdefault(var, Var(var.dtype, var.bounds[1], var.lanes))

    def _element(self, buffer: Buffer, index: Size) -> tuple[Buffer, Size]:
        return self._buffers.get(buffer, buffer), self.size(index) - self._offsets.get(buffer, 0)

    def _expr(self, expr: Expr) -> Expr:
        match expr:
            case Var():
                return self._vars.get(expr, expr)
            case Index(size, dtype):
                return Index(self.size(size), dtype)
            case Load(buffer, index, lanes):
                return Load(*self._element(buffer, index), lanes)
            case Apply(function, dtype, operands):
                return Apply(function, dtype, tuple(map(self._expr, operands)))
        return expr

    def _argument(self, argument: Argument) -> Argument:
        if isinstance(argument, Address):
            return Address(*self._element(*argument))
        return argument if isinstance(argument, Routine | Function) else self.size(argument)

    def _statement(self, statement: Statement) -> Statement:
        size = self.size
        match statement:
            case Let(var, value):
                return Let(self._declare(var), self._expr(value))
            case Set(var, value):
                return Set(self._vars.get(var, var), self._expr(value))
            case Alloc(buffer, is_shared):
                self._buffers[buffer] = local_like(buffer)
                return Alloc(self._buffers[buffer], is_shared)
            case Store(buffer, index, value, adds_atomically):
                return Store(*self._element(buffer, index), self._expr(value), adds_atomically)
            case For(counter, start, stop, body, is_vector, reductions, until, unroll, steps):
                totals = tuple(Reduction(kind, self._vars.get(total, total)) for kind, total in reductions)
                head = (self._declare(counter), size(start), size(stop))
                return For(*head, self.block(body), is_vector, totals, size(until), unroll, steps)
            case Parallel(part, parts, body, work, grain):
                return Parallel(
                    self._declare(part), self._declare(parts), self.block(body), size(work), grain
                )
            case If(condition, body):
                return If(size(condition), self.block(body))
            case Group(body):
                return Group(self.block(body))
            case Call(callee, arguments):
                return Call(callee, tuple(map(self._argument, arguments)))
        assert not isinstance(statement, Spawn), "tasks are outlined last"
        return statement


def local_like(buffer: Buffer) -> Buffer:
    return Buffer(buffer.dtype, buffer.shape, buffer.name, buffer.origin)
