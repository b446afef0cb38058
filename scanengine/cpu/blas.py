"""The BLAS, for large products outside loops."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scanengine.graph.node import DType
from scanengine.perform import limit_blas_callers

_THREADS = "OPENBLAS_NUM_THREADS"


@contextmanager
def _starting_no_threads() -> Iterator[None]:
    """As it loads, OpenBLAS starts a spinning thread for each core, unless this variable says otherwise."""
    os.putenv(_THREADS, "1")
    try:
        yield
    finally:
        if _THREADS in os.environ:
            os.putenv(_THREADS, os.environ[_THREADS])
        else:
            os.unsetenv(_THREADS)


@functools.cache
def library() -> ctypes.CDLL:
    """OpenBLAS, on one thread: our pool divides its work, so two pools never spin against each other.

    It is opened by path, because importing its package would publish its symbols to NumPy and SciPy.
    """
    spec = importlib.util.find_spec("scipy_openblas32")
    folders = spec.submodule_search_locations or [] if spec else []
    for path in (path for folder in folders for path in Path(folder, "lib").glob("libscipy_openblas*")):
        with _starting_no_threads():
            blas = ctypes.CDLL(str(path))
        blas.scipy_openblas_set_num_threads(1)
        blas.scipy_openblas_get_config.restype = ctypes.c_char_p
        built_for = re.search(rb"MAX_THREADS=(\d+)", blas.scipy_openblas_get_config())
        limit_blas_callers(int(built_for[1]) if built_for else 1)
        return blas
    raise RuntimeError("the BLAS is missing; install it with `pip install scipy-openblas32`")


def gemm_address(dtype: DType) -> int:
    function = library().scipy_cblas_sgemm if dtype == "float32" else library().scipy_cblas_dgemm
    return ctypes.cast(function, ctypes.c_void_p).value or 0
