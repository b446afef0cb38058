"""What each `Routine` means, in NumPy. The arguments are those of its C."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from scanengine.executor.records import Gemm
from scanengine.graph.node import Array
from scanengine.loopir.checked_memory import Pointer
from scanengine.loopir.partition import Target


def routines(target: Target) -> dict[str, Callable[..., None]]:
    packed = _Packed(2 * target.vector_bytes)
    return {
        "pack": packed.pack,
        "product": packed.product,
        "gemm": _gemm,
        "poll": lambda registers, work: None,
    }


def _matrix(rows: int, columns: int, row_stride: int, column_stride: int = 1) -> Array:
    """The index of each element."""
    return np.add.outer(np.arange(rows) * row_stride, np.arange(columns) * column_stride)


def _blas_matrix(rows: int, columns: int, stride: int, is_transposed: int) -> Array:
    return _matrix(columns, rows, stride).T if is_transposed else _matrix(rows, columns, stride)


def _gemm(registers: Pointer, *fields: Any) -> None:
    gemm: Any = Gemm(*fields)
    if gemm.m and gemm.n:
        a = gemm.a.read(_blas_matrix(gemm.m, gemm.k, gemm.a_stride, gemm.a_is_transposed))
        b = gemm.b.read(_blas_matrix(gemm.k, gemm.n, gemm.b_stride, gemm.b_is_transposed))
        gemm.c.write(_matrix(gemm.m, gemm.n, gemm.c_stride), a @ b)


class _Packed:
    """Products whose ``[k, n]`` weights lie as ``[panels, k, width]``. Each part takes some panels."""

    def __init__(self, panel_bytes: int) -> None:
        self._panel_bytes = panel_bytes

    def _share(self, k: int, n: int, packed: Pointer, part: int, parts: int) -> tuple[Array, Array]:
        """The part's columns, the padding too, and the ``[k, columns]`` indices of their weights."""
        width = self._panel_bytes // packed.array.itemsize
        panels = -(-n // width)
        columns = np.arange(panels * part // parts * width, panels * (part + 1) // parts * width)
        return columns, np.add.outer(np.arange(k) * width, columns // width * k * width + columns % width)

    def pack(
        self,
        k: int,
        n: int,
        b: Pointer,
        row_stride: int,
        column_stride: int,
        packed: Pointer,
        part: int,
        parts: int,
    ) -> None:
        columns, places = self._share(k, n, packed, part, parts)
        packed.write(places, 0)
        packed.write(
            places[:, columns < n], b.read(_matrix(k, n, row_stride, column_stride)[:, columns[columns < n]])
        )

    def product(
        self,
        m: int,
        n: int,
        k: int,
        a: Pointer,
        a_stride: int,
        packed: Pointer,
        c: Pointer,
        c_stride: int,
        step: int,
        part: int,
        parts: int,
    ) -> None:
        columns, places = self._share(k, n, packed, part, parts)
        padded = a.read(_matrix(m, k, a_stride)) @ packed.read(places)
        c.write(_matrix(m, n, c_stride)[:, columns[columns < n]], padded[:, columns < n])
