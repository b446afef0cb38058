"""The CPU's instructions: calls of compiled functions and of the BLAS."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from scanengine.cpu.kernel_cache import KernelCache
from scanengine.executor.assemble import Assembler
from scanengine.executor.records import Steps
from scanengine.graph.sizes import Atom, Size, at_most, leaves, total
from scanengine.loopir import ir
from scanengine.loopir.lower import loop_function
from scanengine.loopir.matmul import gemm_record
from scanengine.loopir.partition import Target, is_split
from scanengine.loopir.pipeline import optimise
from scanengine.loopir.tiles import tiling_of
from scanengine.loopir.walk import assigned_in, free_in
from scanengine.lowering import program
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.program import (
    Fail,
    Loop,
    MatmulCall,
    Pack,
    Reserve,
    Statement,
    flattened,
    is_float_work,
    work_of,
)
from scanengine.lowering.views import Buffer, Variable
from scanengine.perform import MIN_STEPS_WORK, OWN_ADDRESS_REGISTER, Opcode

_MOST_BRANCHES = 200


class CpuAssembler(Assembler):
    def __init__(self, slots: Mapping[Buffer, int], target: Target, *, profile: bool) -> None:
        super().__init__(slots, profile=profile)
        self.target = target
        self._kernels = KernelCache(target)
        self._parameters: dict[ir.Function, list[ir.Parameter]] = {}
        self.callees: dict[ir.Function | ir.Routine, Variable] = {}
        """The code that the program calls, and the variable that is to hold the address of each."""
        self.atoms[ir.REGISTERS.address] = OWN_ADDRESS_REGISTER

    def _address(self, callee: ir.Function | ir.Routine) -> Size:
        return self.callees.setdefault(callee, Variable()).size

    def _record_for(self, function: ir.Function, addresses: Mapping[Buffer, ir.Address]) -> int:
        def field(parameter: ir.Parameter) -> Size:
            if isinstance(parameter, Buffer):
                buffer, offset = addresses.get(parameter, (parameter, 0))
                return buffer.address.size + offset * buffer.dtype.itemsize
            return parameter.size if isinstance(parameter, Atom) else self._address(parameter)

        if function not in self._parameters:
            self._parameters[function] = free_in(function)
        return self.adjacent(map(field, self._parameters[function]))

    def work(self, statement: Kernel | MatmulCall | Pack) -> None:
        if isinstance(statement, MatmulCall) and not statement.is_packed:
            self._gemm(statement)
            return
        function, addresses = self._kernels.function_for(statement)
        record = self._record_for(function, addresses)
        self.emit(Opcode.CALL, 0, self.size(self._address(function)), record, is_float_work(statement))

    def _gemm(self, product: MatmulCall) -> None:
        a, b, c = product.a, product.b, product.result
        if len(c.shape) > 2:
            at = Variable()
            one = replace(product, a=a.row(at.size), b=b.row(at.size), result=c.row(at.size))
            super().loop(Loop(at, c.shape[0], [one], product.origin, "batch"))
            return
        blas = self._address(ir.Routine("blas", c.source.dtype))
        self.emit(Opcode.GEMM, 0, self.record(gemm_record(a, b, c, blas, lambda view: view.address)))

    def why_not_compiled(self, loop: Loop) -> str | None:
        statements = list(flattened(loop.body))
        if sum(isinstance(each, program.If) for each in statements) > _MOST_BRANCHES:
            return "one function with so many branches would take long to compile"
        for statement in statements:
            if isinstance(statement, Reserve):
                return "its sizes change from step to step"
            if isinstance(statement, Loop) and self._needs_threads(statement):
                return "a loop inside it is divided among threads"
        return "it is being profiled" if self.profile else None

    def _needs_threads(self, loop: Loop) -> bool:
        is_short = at_most(loop.count * work_of(loop.body), 2 * MIN_STEPS_WORK)
        return not is_short and (bool(tiling_of(loop, self.target)) or self._meets_every_step(loop))

    def _meets_every_step(self, loop: Loop) -> bool:
        """Whether threads share just packed products, with results that their number cannot change."""
        work = (each for each in flattened(loop.body) if isinstance(each, Kernel | MatmulCall))
        shared = [each for each in work if is_split(each, self.target)]
        are_products = bool(shared) and all(
            isinstance(each, MatmulCall) and each.is_packed for each in shared
        )
        return self.target.threads > 1 and are_products

    def loop(self, loop: Loop) -> None:
        if self.why_not_compiled(loop):
            super().loop(loop)
            return
        function = optimise(loop_function(loop, self.target, self._failing), self.target)
        record = self._record_for(function, {})
        tiling = tiling_of(loop, self.target)
        steps = Steps(
            function=self._address(function),
            record=record,
            steps=loop.count,
            work=work_of(loop.body) + 1,
            kernels=_launches(loop.body),
            batch=tiling.units if tiling else 1,
            least_tiles=tiling.least_parts if tiling else 1,
            meets_every_step=not function.private and self._meets_every_step(loop),
        )
        self.emit(Opcode.STEPS, 0, self.record(steps))
        assigned = assigned_in(function.body)
        for register, parameter in enumerate(free_in(function), record):
            if isinstance(parameter, Atom) and parameter in assigned:
                self.emit(Opcode.ADD, self.register(parameter), register, self.constant(0))

    def _failing(self, guard: Fail) -> tuple[int, Sequence[int]]:
        number = self.failing(guard)
        return number, self.failures[number].registers


def _launches(step: Sequence[Statement]) -> Size:
    """Those of one step, in all its branches. An inner loop whose length changes counts for one step."""
    inner = [each for each in flattened(step) if isinstance(each, Loop)]
    changing = {*program.assigned_in(step), *(each.counter for each in inner)}

    def of(statement: Statement) -> Size:
        if isinstance(statement, Loop) and changing.isdisjoint(leaves([statement.count])):
            return total(map(of, statement.body)) * statement.count
        if isinstance(statement, program.If | Loop):
            return total(map(of, statement.body))
        return int(is_float_work(statement))

    return total(map(of, step))
