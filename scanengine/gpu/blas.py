"""Large products by cuBLAS, where it is installed."""

from __future__ import annotations

import ctypes
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

from scanengine.executor.records import Blas, Cublas, Operand
from scanengine.gpu.device import Device
from scanengine.gpu.libraries import installed
from scanengine.graph.sizes import Size, less, maximum, product
from scanengine.lowering.program import MatmulCall
from scanengine.lowering.views import View

LARGE = 1 << 22
"""From so many multiplications on, a product is worth a call."""

_TYPES = {"float32": 0, "float64": 1, "float16": 2}  # cudaDataType
_COMPUTE_TYPES = {"float32": 68, "float64": 70}  # cublasComputeType_t. Neither allows TF32.
_OLDEST = 11
"""Before this version, the compute type was another enumeration."""


def cublas_libraries(driver_major: int) -> Iterator[tuple[int, ctypes.CDLL]]:
    """Those that can be loaded and that suit the driver, newest first, each with its major version."""
    found = installed("cublas")
    for major in range(driver_major, _OLDEST - 1, -1):
        try:
            library = ctypes.CDLL(str(found.get(major, f"libcublas.so.{major}")))
        except OSError:
            continue
        yield major, library


@functools.cache
def find_cublas(device: Device) -> Cublas | None:
    for major, library in cublas_libraries(device.driver_major):
        handle = ctypes.c_void_p()
        with device.current():
            status = library.cublasCreate_v2(ctypes.byref(handle))
        if not status:
            functions = library.cublasGemmStridedBatchedEx, library.cublasSetStream_v2
            gemm, set_stream = (ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions)
            return Cublas(gemm, set_stream, handle.value or 0)
        message = f"cuBLAS {major} did not start (status {status}), so large products will be slower"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return None


class BlasCall(NamedTuple):
    record: Blas
    condition: Size
    """Whether the product is large, and its sizes fit cuBLAS's 32 bits."""


def call_for(work: MatmulCall, find: Callable[[], Cublas | None], microseconds: Size) -> BlasCall | None:
    """None if cuBLAS cannot take `work`, or if `find`, which is asked only then, says that there is none.

    cuBLAS is column-major, so it computes ``result.T = b.T @ a.T``.
    """
    *batch, m, n = work.result.shape
    a, b, result = map(_operand, (work.a, work.b, work.result))
    if len(batch) > 1 or a is None or b is None or result is None or result.is_transposed:
        return None
    k, count = work.a.shape[-1], product(batch)
    fits = product(less(size, 1 << 31) for size in (m, n, k, count, a.leading, b.leading, result.leading))
    lengths = [(a, (m, k)), (b, (k, n)), (result, (m, n))]
    apart = product(less(shape[not x.is_transposed], x.leading + 1) for x, shape in lengths)
    condition = less(LARGE - 1, work.work) * fits * apart
    if condition == 0 or (library := find()) is None:
        return None
    operands, results = work.a.source.dtype.name, work.result.source.dtype.name
    types = _TYPES[operands], _TYPES[results], _COMPUTE_TYPES[results]
    return BlasCall(Blas(library, n, m, k, count, b, a, result, *types, microseconds), condition)


def _operand(view: View) -> Operand | None:
    along = next((axis for axis in (-1, -2) if view.has_unit_stride(axis)), None)
    batch = View(view.source, 0, view.shape[:-2], view.strides[:-2])
    if along is None or not (batch.is_ascending or batch.strides == (0,)):
        return None
    across = -3 - along
    leading = maximum(view.shape[along], 1) if view.shape[across] == 1 else view.strides[across]
    return Operand(view.address, along == -2, leading, view.strides[0] if len(view.shape) > 2 else 0)
