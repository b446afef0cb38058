"""What ``device="auto"`` takes, and what is said when a GPU cannot be had."""

import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from benchmarks.gpu_cells import TABLE, Cell
from scanengine.gpu import compiler, libraries
from scanengine.runtime.auto_device import suits_the_cpu
from scanengine.shapecheck.arguments import match_dims
from tests.gpu.test_arrays import on_gpu

ASK = """
print(se.function([], T.constant(1.0), device="auto").device)
try:
    se.function([], T.constant(1.0), device="cuda")
except RuntimeError as error:
    print(error)
"""
WARNING = "RuntimeWarning: the GPU cannot be used, so device='auto' is the CPU: "
NO_PYCUDA = "import sys; sys.modules['pycuda'] = None\n"
FORK = """
import ctypes, os, sys
sys.stdout.flush()
if not os.fork():
    os._exit(ctypes.CDLL("libcuda.so.1").cuInit(0))
print("a child's cuInit gives", os.waitstatus_to_exitcode(os.wait()[1]))
"""


def smoothing(xs):
    return se.recur(lambda h, x: (0.5 * h + x,) * 2, xs[0] * 0, xs)[1]


def stays_on_the_cpu(f, shapes):
    return suits_the_cpu(f._traced.roots, match_dims(f._arguments, tuple(shapes)))


@pytest.mark.parametrize("trains", [False, True])
def test_loops_of_one_thread_or_one_block_suit_the_cpu(trains):
    def stays(cell):
        rows, parameters = cell.shapes()
        shapes = [*((500, *row) for row in rows), *parameters]
        return stays_on_the_cpu(cell.function("reference", trains=trains), shapes)

    narrow = [
        TABLE["garch"],
        Cell("garch", 1, 200),
        Cell("hmm", 16, 1),
        Cell("lstm", 32, 1),
        Cell("kalman", 12, 1),
    ]
    wide = [Cell("garch", 1, 1000), Cell("hmm", 64, 1), Cell("lstm", 32, 16), Cell("mingru", 1024, 1)]
    assert [cell for cell in (*narrow, *wide, *TABLE.values()) if stays(cell)] == [*narrow, TABLE["garch"]]


def test_large_work_beside_a_narrow_loop_or_inside_it_does_not():
    x, w = T.matrix("x"), T.matrix("w")

    def stays(output, *shapes):
        return stays_on_the_cpu(se.function([x, w], output, on_unused_input="ignore"), shapes)

    beside = smoothing((x @ w).sum(1))
    inside = se.recur(lambda h, row: (T.tanh(row + (h @ w).reshape((-1, 8)).sum(0)), h), x[0], x)[1]
    nested = se.recur(lambda h, row: (h + smoothing(w * h)[-1].sum(), h), x.sum(), x)[1]
    assert [stays(beside, (1000, n), (n, n)) for n in (8, 1024)] == [True, False]
    assert [stays(inside, (1000, 8), (8, n)) for n in (64, 1024)] == [True, False]
    assert [stays(nested, (1000, 8), (4, n)) for n in (8, 1024)] == [True, False]
    assert not stays(x + 1, (2, 2), (2, 2))


@pytest.mark.cuda
def test_auto_is_settled_by_the_first_call():
    narrow, wide = np.ones((5, 2), "float32"), np.ones((5, 300), "float32")
    for first, second, device in [(narrow, wide, "cpu"), (wide, narrow, "cuda")]:
        f = se.jit(smoothing, device="auto")
        assert f.device == "cuda"
        for array in (first, second):
            assert (f(array)[-1] == 1.9375).all() and f.device == device


@pytest.mark.cuda
def test_auto_follows_an_argument_or_a_shared_variable_that_is_on_the_gpu():
    narrow, x, scale = np.ones((5, 2), "float32"), T.matrix("x"), se.shared(np.float32(1))
    for array in (narrow, narrow.astype("int16")):
        assert isinstance(se.function([x], smoothing(x), device="auto")(on_gpu(array)), se.DeviceArray)
    se.function([], updates=[(scale, 2 * scale)], device="cuda")()
    f = se.function([x], smoothing(x * scale), device="auto")
    assert (f(narrow)[0, 0], f.device) == (2, "cuda")


@pytest.mark.cuda
@pytest.mark.parametrize("variables", [{"CUDA_VISIBLE_DEVICES": ""}, {"CUDA_VISIBLE_DEVICES": "-1"}])
@pytest.mark.parametrize("prelude", ["", NO_PYCUDA], ids=["PyCUDA", "no PyCUDA"])
def test_without_a_device_auto_is_quiet_and_cuda_says_why(run_python, prelude, variables):
    assert run_python(prelude + ASK, **variables).splitlines() == [
        "cpu",
        "device='cuda' cannot be used: the NVIDIA driver sees no device (is CUDA_VISIBLE_DEVICES hiding it?)",
    ]


@pytest.mark.cuda
@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"CUDASIM_DRIVER_VERSION": "11080"}, "the driver supports CUDA 11, which is too old for NVRTC 13"),
        ({"CUDASIM_DRIVER_VERSION": "11020"}, "the driver supports CUDA 11.2, and 11.4 is the least"),
        ({"CUDASIM_CAPABILITY": "70"}, "cannot compile for sm_70; run `pip install nvidia-cuda-nvrtc-cu12`"),
        ({"CUDASIM_CAPABILITY": "200"}, "for sm_200; run `pip install --upgrade nvidia-cuda-nvrtc`"),
    ],
)
def test_with_a_gpu_that_cannot_be_used_auto_warns_and_cuda_says_why(run_python, variables, reason):
    device, refusal, warning, *_ = run_python(ASK, **variables).splitlines()
    assert device == "cpu"
    assert refusal.startswith("device='cuda' cannot be used: ") and reason in refusal
    assert WARNING in warning and reason in warning


@pytest.mark.cuda
def test_without_pycuda_auto_leaves_cuda_to_the_children_of_a_fork(run_python):
    printed = run_python(NO_PYCUDA + ASK + FORK)
    assert "a child's cuInit gives 0" in printed
    assert WARNING + "PyCUDA cannot be imported" in printed
    assert "a child's cuInit gives 3" in run_python(ASK + FORK)


@pytest.mark.cuda
def test_a_program_that_suits_the_cpu_does_not_start_cuda(run_python):
    source = "se.jit(lambda x: se.recur(lambda h, x: (h + x, h), x[0], x), device='auto')(np.ones(9))"
    assert run_python(source + FORK) == "a child's cuInit gives 0\n"


@pytest.mark.cuda
@pytest.mark.parametrize(("status", "count", "warns"), [(0, 1, True), (0, 0, False), (9, 1, False)])
def test_without_pycuda_the_management_library_says_if_there_is_a_gpu(
    run_python, tmp_path, status, count, warns
):
    source = f"""
        int nvmlInit_v2(void) {{ return {status}; }}
        int nvmlDeviceGetCount_v2(unsigned *count) {{ *count = {count}; return 0; }}
        int nvmlShutdown(void) {{ return 0; }}
    """
    path = tmp_path / "nvml.so"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    printed = run_python(f"import ctypes; ctypes.CDLL({str(path)!r})\n" + NO_PYCUDA + ASK)
    assert printed.startswith("cpu\n") and (WARNING in printed) == warns


def test_each_major_version_of_a_library_is_found(tmp_path, monkeypatch):
    names = [
        "libx.so.11.2",
        "libx.so.12",
        "libx.so.12.9.86",
        "libx.so",
        "libx.alt.so.13",
        "libx-builtins.so.13.0",
    ]
    (tmp_path / "lib64").mkdir()
    for name in names:
        (tmp_path / "lib64" / name).touch()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    found = {major: path.name for major, path in libraries.installed("x").items()}
    assert found == {11: "libx.so.11.2", 12: "libx.so.12"}


def test_an_older_compiler_is_taken_for_a_card_that_the_newest_has_dropped(monkeypatch):
    class Nvrtc(str):
        def architectures(self):
            return {"13": ["sm_75", "sm_120"], "12": ["sm_70", "sm_75"]}[self]

    monkeypatch.setattr(compiler, "installed", lambda name: {12: "12", 13: "13"})
    monkeypatch.setattr(compiler, "_nvrtc", Nvrtc)
    assert [compiler.find_compiler(*given) for given in [(13, "sm_75"), (13, "sm_70"), (12, "sm_75")]] == [
        "13",
        "12",
        "12",
    ]


def test_the_gpu_extra_brings_a_cublas_of_the_compilers_major_version():
    settings = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    versions = dict(each.split(">=") for each in settings["project"]["optional-dependencies"]["gpu"])
    assert versions["nvidia-cublas"] == versions["nvidia-cuda-nvrtc"]
