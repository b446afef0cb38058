"""The CPU's instructions: calls of kernels, of step functions and of the BLAS."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from scanengine.cpu import blas
from scanengine.cpu.functions import Module
from scanengine.cpu.sharing import ROWS_OF_A_TILE, bands_of, has_long_rows, share_of, shared_work
from scanengine.graph.sizes import Size, at_most, total
from scanengine.lowering.assemble import Assembler
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.program import Loop, Pack, Product, Reserve, flattened, is_float_work, work_of
from scanengine.lowering.views import Buffer, Variable, View
from scanengine.perform import Opcode

_ROWS_FOR_WEIGHTS = [(1 << 16, 0), (1 << 20, ROWS_OF_A_TILE), (1 << 62, 32)]
"""The rows that a thread needs to make up for reading all the weights itself, as they outgrow its caches."""


class CpuAssembler(Assembler):
    def __init__(
        self, slots: Mapping[Buffer, int], threads: int, vector_bytes: int, *, profile: bool
    ) -> None:
        super().__init__(slots, profile=profile)
        self.module = Module(self, threads, vector_bytes)

    def work(self, statement: Kernel | Product | Pack) -> None:
        if isinstance(statement, Product) and not statement.is_packed:
            self._gemm(statement)
            return
        function, share = self.module.task(statement), self.record(share_of(statement))
        self.emit(Opcode.KERNEL, 0, function, share, is_float_work(statement))

    def _gemm(self, product: Product) -> None:
        a, b, c = product.a, product.b, product.result
        if len(c.shape) > 2:
            at = Variable()
            one = replace(product, a=a.row(at.size), b=b.row(at.size), result=c.row(at.size))
            super().loop(Loop(at, c.shape[0], [one], product.origin, "batch"))
            return
        dtype = c.source.dtype
        fields = [blas.gemm_address(dtype), dtype.itemsize, *c.shape, a.shape[1], *_matrix(a), *_matrix(b)]
        self.emit(Opcode.GEMM, 0, self.record([*fields, *_matrix(c)[:2], 0]))

    def why_not_compiled(self, loop: Loop) -> str | None:
        for statement in flattened(loop.body):
            if isinstance(statement, Loop):
                return "it holds another loop"
            if isinstance(statement, Reserve):
                return "its sizes change from step to step"
            if isinstance(statement, Product) and not statement.is_packed:
                return "it calls the BLAS"
        return "it is being profiled" if self.profile else None

    def divides_rows(self, loop: Loop) -> bool:
        """Not if each thread would read all of large weights for just a row or two, or a row is too long."""
        if loop.rows is None or self.module.threads == 1 or has_long_rows(loop):
            return False
        weights = total(each.b.buffer.count for each in loop.body if isinstance(each, Product))
        enough = next(rows for most, rows in _ROWS_FOR_WEIGHTS if not at_most(most + 1, weights))
        return not at_most(loop.rows + 1, enough * self.module.threads)

    def loop(self, loop: Loop) -> None:
        if self.why_not_compiled(loop):
            super().loop(loop)
            return
        by_rows = self.divides_rows(loop)
        kernels = sum(map(is_float_work, flattened(loop.body)))
        work = work_of(loop.body) + 1
        shared = [] if by_rows else shared_work(loop, self.module.threads)
        meets = self.module.threads > 1 and bool(shared) and all(isinstance(each, Product) for each in shared)
        rows, bands = (loop.rows or 1, bands_of(loop)) if by_rows else (1, 1)
        steps = self.record([0, loop.count, work, kernels, rows, bands, int(meets)])
        self.emit(Opcode.ADD, steps, self.module.steps(loop, by_rows=by_rows), self.constant(0))
        self.emit(Opcode.STEPS, 0, steps)


def _matrix(view: View) -> list[Size]:
    """The address, the leading stride and whether it is transposed, as the BLAS takes a matrix."""
    is_transposed = not view.has_unit_stride(1)
    stride = 0 if view.shape[is_transposed] == 1 else view.strides[is_transposed]
    return [view.address, stride, int(is_transposed)]
