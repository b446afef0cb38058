"""Products and reductions outside loops: by our own kernels, and by cuBLAS."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.gpu import blas
from scanengine.gpu.device import open_device

pytestmark = pytest.mark.cuda

LAYOUTS = {
    "plain": lambda a, b: a[0] @ b[0],
    "transposed": lambda a, b: b[0].T @ a[0].T,
    "mixed": lambda a, b: a[0] @ a[1].T,
    "padded": lambda a, b: a[1, 1:, 2:] @ b[0, 2:, :-3],
    "batched": lambda a, b: a @ b,
    "repeated": lambda a, b: a @ b[1],
    "reversed": lambda a, b: a[0, ::-1] @ b[0],
    "strided": lambda a, b: a[0, :, ::2] @ b[0, ::2],
}
BY_CUBLAS = len(LAYOUTS) - 2


def check_layouts(dtype, m=37, k=45, n=29):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(dtype) for shape in [(2, m, k), (2, k, n)]]
    inputs = [T.tensor(shape=array.shape, dtype=dtype) for array in arrays]
    results = se.function(inputs, [layout(*inputs) for layout in LAYOUTS.values()], device="cuda")(*arrays)
    for (name, layout), result in zip(LAYOUTS.items(), results, strict=True):
        expected = layout(*(array.astype("float64") for array in arrays))
        tolerance = 2 * np.finfo(dtype).eps * np.abs(expected).max() * (1 if dtype == "float16" else 4)
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_own_kernels_take_any_strides(dtype):
    check_layouts(dtype)


def test_float16_products_are_summed_in_float32():
    a, b = T.matrix(dtype="float16"), T.matrix(dtype="float16")
    ones = np.ones((130, 3000), "float16")  # a float16 sum of ones sticks at 2048
    np.testing.assert_array_equal(se.function([a, b], a @ b, device="cuda")(ones, ones[:33].T), 3000)


def test_large_reductions_are_shared_among_blocks():
    x = T.matrix(dtype="int64")
    f = se.function([x], [x.sum(), x.max(axis=0), (x * x).min(axis=1)[:5]], device="cuda")
    for rows in (30_001, 7, 1):
        array = np.random.default_rng(rows).integers(-(10**6), 10**6, (rows, 3))
        np.testing.assert_equal(f(array), [array.sum(), array.max(axis=0), (array * array).min(axis=1)[:5]])


@pytest.fixture(scope="module")
def with_cublas(tmp_path_factory):
    """The environment in which the loader finds the stand-in for cuBLAS."""
    if os.environ.get("CUDASIM") != "1":
        pytest.skip("a real GPU has the real cuBLAS, or none")
    folder, source = tmp_path_factory.mktemp("cublas"), Path(__file__).with_name("cublas.c")
    driver = Path(os.environ["LD_LIBRARY_PATH"].split(os.pathsep)[0], "libcuda.so.1")
    includes = Path(os.environ["CUDASIM_TOOLKIT"], "include")
    command = [
        "gcc",
        "-O1",
        "-shared",
        "-fPIC",
        "-I",
        includes,
        source,
        driver,
        "-o",
        folder / "libcublas.so.13",
    ]
    subprocess.run(command, check=True)
    return {"LD_LIBRARY_PATH": f"{folder}{os.pathsep}{os.environ['LD_LIBRARY_PATH']}"}


PRELUDE = """
import ctypes
from scanengine.gpu import blas
from tests.gpu.test_products import check_layouts
blas.LARGE, blas.installed = 1000, lambda name: {}
def seen(name):
    return ctypes.c_int.in_dll(ctypes.CDLL("libcublas.so.13"), name).value
"""


def test_cublas_gets_the_right_layouts_and_types(with_cublas, run_python):
    source = """
for dtype in ("float32", "float64", "float16"):
    check_layouts(dtype)
    print(seen("calls"), seen("last_operand_type"))
a, b = T.matrix(), T.matrix()
f, before = se.function([a, b], a @ b, device="cuda"), seen("calls")
for m, k in [(40, 30), (2, 3), (40, 0), (0, 30), (1, 1200), (1200, 1)]:
    assert np.array_equal(f(np.ones((m, k), "f"), np.ones((k, 20), "f")), np.full((m, 20), k))
print(seen("calls") - before)
"""
    *typed, of_sizes = run_python(PRELUDE + source, **with_cublas).splitlines()
    assert typed[:2] == [f"{BY_CUBLAS} 0", f"{2 * BY_CUBLAS} 1"]
    assert typed[2].endswith(" 2")
    assert of_sizes == "3"  # neither the small nor the empty


def test_cublas_works_on_the_calls_stream(with_cublas, run_python):
    source = """
from scanengine.gpu.streams import on_stream
from tests.gpu.test_streams import new_stream
last = lambda: ctypes.c_void_p.in_dll(ctypes.CDLL("libcublas.so.13"), "last_stream").value
f, a = se.jit(lambda a: a @ a, device="cuda"), np.ones((20, 20), "f")
with on_stream(0, stream := new_stream()):
    print(f(a)[0, 0], last() == stream)
print(f(a)[0, 0], last())
"""
    assert run_python(PRELUDE + source, **with_cublas).split() == ["20.0", "True", "20.0", "None"]


def test_a_cublas_that_does_not_start_is_reported_and_not_needed(with_cublas, run_python):
    printed = run_python(PRELUDE + "check_layouts('float32')", CUBLAS_REFUSES="1", **with_cublas)
    assert "cuBLAS 13 did not start" in printed


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_real_cublas_gets_the_right_layouts(dtype, monkeypatch):
    if os.environ.get("CUDASIM") == "1" or not blas.find_cublas(open_device(0)):
        pytest.skip("needs a real GPU with cuBLAS")
    monkeypatch.setattr(blas, "LARGE", 1000)
    check_layouts(dtype)


def test_a_product_large_enough_for_cublas_is_right():
    a, b = T.matrix(), T.matrix()
    left, right = (np.random.default_rng(0).integers(-3, 4, s).astype("f") for s in [(260, 130), (130, 125)])
    np.testing.assert_array_equal(se.function([a, b], a @ b, device="cuda")(left, right), left @ right)
