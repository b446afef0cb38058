"""Matrix products in the loop IR: register tiles if small, or calls of the packed routine or the BLAS."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from scanengine.executor.records import Gemm
from scanengine.graph.sizes import Size, floor_divide
from scanengine.loopir import ir
from scanengine.loopir.builder import Builder, call
from scanengine.loopir.partition import Target, is_split, work_and_grain
from scanengine.loopir.registers import Strip, strips_of
from scanengine.lowering.program import MatmulCall, Pack
from scanengine.lowering.views import View

_ACCUMULATORS, _TILE_ROWS, _TILE_STRIPS = 12, 6, 4
"""The sums of a tile and its strips of one row of weights fit in 16 vector registers."""
_Pointer = TypeVar("_Pointer")


def lower_pack(out: Builder, pack: Pack, target: Target) -> None:
    matrix = pack.matrix
    with _in_parts(out, pack, is_split(pack, target)) as share:
        arguments = (*matrix.shape, _start(matrix), *matrix.strides, ir.Address(pack.packed, 0), *share)
        out.emit(ir.Call(ir.Routine("pack", pack.packed.dtype), arguments))


def lower_matmul(out: Builder, product: MatmulCall, target: Target, step: Size, *, may_split: bool) -> None:
    a, b, c = product.a, product.b, product.result
    dtype = c.source.dtype
    if product.is_inline:
        _inline(out, a, b, c, target.vector_bytes // dtype.itemsize)
        return
    if product.is_packed:
        with _in_parts(out, product, may_split and is_split(product, target)) as share:
            operands = (_start(a), a.strides[0], _start(b), _start(c), c.strides[0])
            out.emit(ir.Call(ir.Routine("product", dtype), (*c.shape, b.shape[1], *operands, step, *share)))
        return
    with ExitStack() as batch:
        while len(c.shape) > 2:
            at = batch.enter_context(out.loop(0, c.shape[0]))
            a, b, c = a.row(at), b.row(at), c.row(at)
        gemm: Gemm[ir.Argument] = gemm_record(a, b, c, ir.Routine("blas", dtype), _start)
        out.emit(ir.Call(ir.GEMM, (ir.Address(ir.REGISTERS, 0), *gemm)))


def gemm_record(
    a: View, b: View, c: View, blas: _Pointer, start: Callable[[View], _Pointer]
) -> Gemm[_Pointer]:
    """For ``c = a @ b``, which are matrices. `start` gives the address of one."""
    (m, n), k = c.shape, a.shape[1]
    return Gemm(
        blas, c.source.dtype.itemsize, m, n, k,
        start(a), *_blas_layout(a),
        start(b), *_blas_layout(b),
        start(c), _blas_layout(c)[0],
    )  # fmt: skip


def _inline(out: Builder, a: View, b: View, c: View, lanes: int) -> None:
    rows, columns = c.shape
    assert isinstance(columns, int)
    strips = strips_of(columns, lanes)
    for group in (strips[at : at + _TILE_STRIPS] for at in range(0, len(strips), _TILE_STRIPS)):
        most = min(_ACCUMULATORS // len(group), _TILE_ROWS)
        height = math.ceil(rows / math.ceil(rows / most)) if isinstance(rows, int) else 1
        whole = floor_divide(rows, height)
        with out.loop(0, whole) as tile:
            _tile(out, a.rows(tile * height, height), b, c.rows(tile * height, height), group)
        if (rest := rows - whole * height) != 0:
            _tile(out, a.rows(rows - rest, rest), b, c.rows(rows - rest, rest), group)


def _tile(out: Builder, a: View, b: View, c: View, strips: list[Strip]) -> None:
    """A few rows of `c`. Each strip of a row is summed in a vector register."""
    (height, depth), dtype = a.shape, c.source.dtype
    assert isinstance(height, int)
    sums = [[out.let(ir.Zeros(dtype, strip.lanes)) for strip in strips] for _ in range(height)]
    with out.loop(0, depth) as at:
        vectors = [out.let(_elements(b, at, *strip)) for strip in strips]
        for row, totals in enumerate(sums):
            factor = out.let(_elements(a, row, at))
            for total, vector in zip(totals, vectors, strict=True):
                out.emit(ir.Set(total, call("add", total, call("multiply", factor, vector))))
    for row, totals in enumerate(sums):
        for total, strip in zip(totals, strips, strict=True):
            out.emit(ir.Store(c.buffer, _elements(c, row, strip.first).index, total))


def _elements(matrix: View, row: Size, column: Size, lanes: int = 1) -> ir.Load:
    return ir.Load(matrix.buffer, matrix.row(row).row(column).offset, lanes)


def _blas_layout(view: View) -> tuple[Size, int]:
    """The leading stride of a matrix, and whether it is transposed."""
    is_transposed = not view.has_unit_stride(1)
    return 0 if view.shape[is_transposed] == 1 else view.strides[is_transposed], int(is_transposed)


@contextmanager
def _in_parts(out: Builder, work: MatmulCall | Pack, is_parallel: bool) -> Iterator[tuple[Size, Size]]:
    if not is_parallel:
        yield 0, 1
        return
    with out.parallel(*work_and_grain(work)) as share:
        yield share


def _start(view: View) -> ir.Address:
    return ir.Address(view.buffer, view.offset)
