"""The executor keeps within what OpenBLAS was built for."""

import ctypes
import mmap
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from scanengine import perform
from scanengine.cpu import blas
from scanengine.executor.records import Gemm


def multiply(gemm, threads=1):
    registers = np.full(perform.RESERVED_REGISTERS, threads)
    routine = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * (1 + len(gemm)))(perform.ROUTINES["gemm"])
    return routine(registers.ctypes.data, *gemm)


def most_at_once(path, callers, threads):
    library = ctypes.CDLL(path)
    blas.library()
    address = ctypes.cast(library.gemm, ctypes.c_void_p).value
    gemm = Gemm(address, 4, 256 * 16 if threads > 1 else 1, 256, 256, 0, 256, 0, 0, 256, 0, 0, 256)
    with ThreadPoolExecutor(callers) as pool:
        assert not any(pool.map(multiply, [gemm] * callers, [threads] * callers))
    return ctypes.c_int.in_dll(library, "most").value


@pytest.mark.parametrize(("callers", "threads"), [(1, 200), (200, 1)])
def test_no_more_threads_are_in_the_blas_than_it_was_built_for(tmp_path, callers, threads):
    path, source = tmp_path / "crowded.so", Path(__file__).with_name("crowded_blas.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", path], check=True)
    # In a process of its own, since the pool's threads never end.
    script = (
        f"from tests.cpu.test_blas import most_at_once as f; print(f({str(path)!r}, {callers}, {threads}))"
    )
    most = int(subprocess.check_output([sys.executable, "-c", script], cwd=source.parents[2]))
    [built_for] = re.findall(rb"MAX_THREADS=(\d+)", blas.library().scipy_openblas_get_config())
    assert 1 < most <= int(built_for)


@pytest.mark.parametrize("spread", ["a", "a.T", "b", "b.T", "c"])
def test_rows_may_lie_further_apart_than_32_bits_can_say(spread):
    stride, no_reserve = 2**31 + 8, 0x4000
    memory = mmap.mmap(-1, 4 * (2 * stride + 3), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    far = np.ndarray((3, 3), "float32", memory, strides=(4 * stride, 4))
    matrices = {name: np.zeros((3, 3), "float32") for name in "abc"}
    matrices[spread[0]] = far.T if spread.endswith(".T") else far
    a, b, c = matrices.values()
    a[:], b[:] = np.arange(18).reshape(2, 3, 3)
    fields = [n for x in (a, b, c) for n in (x.ctypes.data, max(x.strides) // 4, int(x.strides[0] == 4))]
    assert multiply(Gemm(blas.gemm_address(a.dtype), 4, 3, 3, 3, *fields[:-1])) == 0
    np.testing.assert_array_equal(c, a.copy() @ b.copy())
