"""`benchmarks/gpu_static.py` counts rightly: on kernels whose counts are known, and against real launches."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import scanengine as se
from benchmarks.gpu_cards import CARDS, H100
from benchmarks.gpu_cells import NAMES, Cell
from benchmarks.gpu_offline import OfflineDevice, dry_run
from benchmarks.gpu_static import report_on
from benchmarks.sass import Kernel, disassemble
from scanengine.gpu.compiler import cubin_for
from scanengine.gpu.device import open_device

pytestmark = pytest.mark.cuda

SOURCE = """
#define KERNEL(name) extern "C" __global__ void name(int rows, long long end, const float *x, float *y)
#define ROLLED _Pragma("unroll 1")

KERNEL(chained) {  // Each load needs the one before, and the steps are not the outermost loop.
    ROLLED for (int row = threadIdx.x; row < rows; row += 32) {
        int at = row;
        ROLLED for (long long t = 0; t < end; t++) y[t] = at = x[(int)x[at]];
    }
}
KERNEL(together) {
    float h = 0;
    #pragma unroll 4
    for (long long t = 0; t < end; t++) h = h * h + __ldg(x + t * 32 + threadIdx.x);
    y[threadIdx.x] = h;
}
KERNEL(ahead) {  // The work of a step outlasts the next step's load.
    float h = 0, next = x[threadIdx.x];
    ROLLED for (long long t = 0; t < end; t++) {
        const float now = next + h;
        __syncthreads();
        next = x[(t + 1) * 32 + threadIdx.x];
        __syncthreads();
        #pragma unroll
        for (int i = 0; i < 200; i++) h = h * h + now;
    }
    y[threadIdx.x] = h;
}
KERNEL(meeting) {
    float stack[64];
    ROLLED for (int i = 0; i < 64; i++) stack[i] = x[i];
    ROLLED for (long long t = 0; t < end; t++) {
        __syncthreads();
        if (threadIdx.x == 0) {
            atomicAdd(y, 1.0f);
            while (*(volatile float *)y < t) {}
        }
        __syncthreads();
        y[1 + t] = stack[t * rows & 63];
    }
}
"""


@functools.cache
def listing(architecture):
    return disassemble(cubin_for(open_device(0).compiler, SOURCE, architecture, se.config.cache_dir))


def step_of(name, architecture):
    kernel = Kernel(name, listing(architecture))
    line = SOURCE[: SOURCE.index("t < end", SOURCE.index(f"KERNEL({name})"))].count("\n") + 1
    return kernel, kernel.counts(kernel.loop_at(line), repeats=True)


@pytest.mark.parametrize("architecture", CARDS)
def test_a_wait_is_for_loads_that_are_still_in_flight(architecture):
    found = {name: step_of(name, architecture)[1] for name in ("chained", "together", "ahead")}
    assert {name: (x.global_loads, x.waits) for name, x in found.items()} == {
        "chained": (2, 2),
        "together": (4, 1),
        "ahead": (1, 0),
    }
    assert 200 < found["ahead"].instructions - found["ahead"].integer_instructions < 215


@pytest.mark.parametrize("architecture", CARDS)
def test_barriers_and_the_stack_are_counted(architecture):
    kernel, counts = step_of("meeting", architecture)
    assert (counts.block_barriers, counts.grid_barriers, counts.global_loads) == (2, 1, 0)
    assert (kernel.stack_bytes, counts.local_accesses) == (256, 1)
    assert step_of("ahead", architecture)[0].stack_bytes == 0


def test_a_line_of_another_kernel_has_no_loop():
    line = SOURCE[: SOURCE.index("t < end")].count("\n") + 1
    found = [bool(Kernel(name, listing("sm_90")).loop_at(line)) for name in ("chained", "together")]
    assert found == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_cell_gives_the_interpreters_results(name):
    cell = Cell(name, 3, 2)
    found, wanted = (cell.function(x, trains=True)(*cell.arguments(4)) for x in ("cpu", "reference"))
    for got, expected in zip(found, wanted, strict=True):
        assert abs(expected).max() > 0
        np.testing.assert_allclose(got, expected, atol=1e-4 * abs(expected).max(), equal_nan=False)


@pytest.mark.usefixtures("stand_in")
def test_a_dry_run_finds_the_memory_of_a_real_call():
    cell = Cell("gru", 8, 2)
    f = cell.function("cuda", trains=True)
    f(*cell.arguments(5))
    report = report_on(cell, "sm_90", trains=True, steps=5)
    assert (report.peak_bytes, [loop.launches for loop in report.loops]) == (f.stats.peak_bytes, [0, 0])


def test_a_loop_of_launches_is_found_too():
    cell = Cell("mingru", 8, 2)
    with OfflineDevice(H100).opened(), se.config.change(profile=True):
        [loop] = dry_run(cell.function("cuda", trains=False), cell.arguments(3)).loops
    assert not loop.is_one_kernel and loop.launches


def test_the_table_needs_no_driver():
    script = Path(__file__).parents[2] / "benchmarks" / "gpu_static.py"
    command = [sys.executable, script, "mingru:64:2", "--arch=sm_89", "--only=forward"]
    hidden = os.environ | {"LD_LIBRARY_PATH": "", "CUDA_VISIBLE_DEVICES": ""}
    head, cell, loop, _ = subprocess.check_output(command, env=hidden, text=True).splitlines()
    assert head.startswith("sm_89") and cell == "mingru H=64 B=2 float32"
    assert loop.split()[:4] == ["forward,", "loop", "1", "plain"]
