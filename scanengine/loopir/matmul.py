"""Matrix products in the loop IR: calls of the packed routine or of the BLAS."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from scanengine.graph.sizes import Size
from scanengine.loopir import ir
from scanengine.loopir.builder import Builder
from scanengine.loopir.partition import Target, is_split, work_and_grain
from scanengine.lowering.program import Pack, Product
from scanengine.lowering.views import View


def lower_pack(out: Builder, pack: Pack, target: Target) -> None:
    matrix = pack.matrix
    with _in_parts(out, pack, is_split(pack, target)) as share:
        arguments = (*matrix.shape, _start(matrix), *matrix.strides, ir.Address(pack.packed, 0), *share)
        out.emit(ir.Call(ir.Routine("pack", pack.packed.dtype), arguments))


def lower_matmul(out: Builder, product: Product, target: Target, step: Size, *, may_split: bool) -> None:
    a, b, c = product.a, product.b, product.result
    dtype = c.source.dtype
    if product.is_packed:
        with _in_parts(out, product, may_split and is_split(product, target)) as share:
            operands = (_start(a), a.strides[0], _start(b), _start(c), c.strides[0])
            out.emit(ir.Call(ir.Routine("product", dtype), (*c.shape, b.shape[1], *operands, step, *share)))
        return
    with ExitStack() as batch:
        while len(c.shape) > 2:
            at = batch.enter_context(out.loop(0, c.shape[0]))
            a, b, c = a.row(at), b.row(at), c.row(at)
        head = (ir.Address(ir.REGISTERS, 0), ir.Routine("blas", dtype), dtype.itemsize, *c.shape, a.shape[1])
        matrices = (_start(a), *blas_layout(a), _start(b), *blas_layout(b), _start(c), blas_layout(c)[0])
        out.emit(ir.Call(ir.GEMM, (*head, *matrices)))


def blas_layout(view: View) -> tuple[Size, int]:
    """The leading stride of a matrix, and whether it is transposed."""
    is_transposed = not view.has_unit_stride(1)
    return 0 if view.shape[is_transposed] == 1 else view.strides[is_transposed], int(is_transposed)


@contextmanager
def _in_parts(out: Builder, work: Product | Pack, is_parallel: bool) -> Iterator[tuple[Size, Size]]:
    if not is_parallel:
        yield 0, 1
        return
    with out.parallel(*work_and_grain(work)) as share:
        yield share


def _start(view: View) -> ir.Address:
    return ir.Address(view.buffer, view.offset)
