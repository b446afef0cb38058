"""What NVIDIA's assembler makes of the kernels for full-sized cells. Nothing is run, and nothing is timed.

``SCANENGINE_ALL_KERNELS=1`` looks for spills in more cells, at more sizes.
"""

import functools
import itertools
import math
import os

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from benchmarks.gpu_cards import CARDS, H100, RTX_4090
from benchmarks.gpu_cells import GATED, MAMBA_ORDER, Cell
from benchmarks.gpu_offline import OfflineDevice, dry_run
from benchmarks.gpu_static import CELLS, STEPS, report_on
from scanengine.gpu.device import open_device

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

TIGHTEST = [(CELLS[name], "sm_80") for name in ("lnlstm", "deltanet")] + [(CELLS["lstm-float32"], "sm_89")]
MORE = itertools.product((*GATED, "garch", "hmm"), (256, 512, 1024), [16], ("float32", "float16"))
ALL = itertools.product([*CELLS.values(), *itertools.starmap(Cell, MORE)], CARDS)


@functools.cache
def report(name, *, trains):
    return report_on(CELLS[name], "sm_90", trains=trains)


def forward(name):
    [loop] = report(name, trains=False).loops
    return loop


@pytest.mark.parametrize("name", CELLS)
def test_a_loop_is_one_kernel_with_no_stack_and_is_cooperative_only_if_its_blocks_meet(name):
    for loop in report(name, trains=True).loops:
        assert (loop.launches, loop.stack_bytes, loop.local_accesses) == (0, 0, 0)
        assert loop.is_cooperative == (loop.grid_barriers > 0) == (CELLS[name].name in GATED)


@pytest.mark.parametrize(
    ("cell", "architecture"), list(ALL) if os.environ.get("SCANENGINE_ALL_KERNELS") else TIGHTEST, ids=str
)
def test_no_loop_spills(cell, architecture):
    assert {loop.stack_bytes for loop in report_on(cell, architecture, trains=True).loops} == {0}


@pytest.mark.parametrize(
    ("name", "elements", "most_each", "least_blocks"),
    [
        ("mingru", 16 * 1024, 1, 128),
        ("mingru-1", 1024, 1, 32),
        ("mamba", 8 * 1536 * MAMBA_ORDER, 8, H100.multiprocessors),
        ("deltanet", 64 * 128 * 128, 32, H100.multiprocessors),
    ],
)
def test_a_state_is_spread_over_the_device_and_stays_in_registers(name, elements, most_each, least_blocks):
    loop = forward(name)
    assert loop.blocks * loop.threads * most_each >= elements and loop.blocks >= least_blocks
    assert (loop.rereads, loop.waits, loop.block_barriers) == (0, 0, 0)


@pytest.mark.parametrize(("name", "state"), [("mamba", 8 * 1536 * MAMBA_ORDER), ("deltanet", 64 * 128 * 128)])
def test_training_keeps_under_a_quarter_of_a_large_states_history(name, state):
    rows, _ = CELLS[name].shapes()
    gradients = STEPS * 4 * sum(map(math.prod, rows))
    assert report(name, trains=True).peak_bytes - gradients < STEPS * 4 * state / 4


@pytest.mark.parametrize(("name", "instructions", "barriers"), [("lstm", 350, 3), ("lnlstm", 1100, 10)])
def test_a_float16_cell_has_a_short_step_on_tensor_cores(name, instructions, barriers):
    loop = forward(name)
    assert loop.instructions <= instructions and loop.block_barriers <= barriers
    assert (loop.waits, loop.grid_barriers, loop.inner_loops) == (1, 1, 0)
    assert loop.opcodes["HMMA"] > 0 and loop.shared_bytes < 16_384  # so the weights are in registers


def test_a_float32_product_is_mostly_multiplications():
    assert forward("lstm-float32").waits <= 2
    _, backward = report("lstm-float32", trains=True).loops
    assert backward.integer_instructions * 128 <= backward.opcodes["FFMA"] * 32


def test_a_large_batch_takes_one_pass_over_the_sequence():
    loop = forward("lstm-256")
    assert (loop.launches, loop.grid_barriers) == (0, 1) and loop.blocks <= H100.multiprocessors


def range_steps(card, paths, dtype):
    start = T.tensor(shape=("N",), dtype=dtype)
    last, _ = se.recur(lambda x, _: (x * T.exp(-x / 100) + 1, None), start, length=10**6)
    with OfflineDevice(card).opened():
        [loop] = dry_run(se.function([start], last, device="cuda"), [np.empty(paths, dtype)]).loops
    return loop.range_steps


def test_a_range_follows_the_work_the_float64_rate_and_the_watchdog():
    steps = range_steps(RTX_4090, 10**7, "float64")
    operations = 25 * 10**7 * steps
    each_second = 128 / RTX_4090.float64_slowdown * RTX_4090.multiprocessors * RTX_4090.kilohertz * 1000
    assert 0.002 < operations / each_second < 0.2
    assert range_steps(RTX_4090, 10**6, "float64") > 5 * steps
    assert range_steps(RTX_4090, 10**7, "float32") > 5 * steps
    assert range_steps(RTX_4090._replace(has_watchdog=False), 10**7, "float64") > 3 * steps


def test_a_kernel_that_spills_is_planned_again_with_fewer_registers(monkeypatch):
    usual = forward("mingru").unrolled
    monkeypatch.setattr("scanengine.gpu.device.LoadedModule.resources", lambda *_: (255, 8))
    [loop] = report_on(CELLS["mingru"], "sm_90", trains=False).loops
    assert 1 < loop.unrolled < usual


@pytest.mark.usefixtures("stand_in")
def test_the_limits_are_the_drivers_attributes():
    assert open_device(0).limits == H100
