"""What each stage of planning a loop decides, read from the plan. Nothing is compiled."""

from unittest import mock

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from benchmarks.gpu_cards import H100
from scanengine.cpu.backend import CpuBackend
from scanengine.gpu.backend import _TARGET
from scanengine.gpu.persistent.ownership import compacted
from scanengine.gpu.schedules import Restriction, choose, only
from scanengine.graph.origin import current_origin
from scanengine.loopir import ir
from scanengine.loopir.walk import statements_in
from scanengine.lowering.kernel import Access
from scanengine.lowering.lower import lower_computation
from scanengine.lowering.program import Loop, Machine
from scanengine.lowering.views import Buffer


def plans(inputs, outputs, schedule="one kernel"):
    arrays = [np.empty([n if isinstance(n, int) else 40 for n in x._value.shape], "float32") for x in inputs]
    with mock.patch.object(CpuBackend, "compile") as compiling:
        se.function(inputs, outputs, device="cpu").explain(*arrays)
    program = lower_computation(compiling.call_args.args[0], se.config, _TARGET, Machine(None, False))
    with only(schedule):
        return [choose(x, H100, {}, 0, Restriction()).plan for x in program.body if isinstance(x, Loop)]


def calls(plan):
    found = (each for each in statements_in(plan.kernel.function.body) if isinstance(each, ir.Call))
    return [each.callee.name for each in found if each.callee.name != "await"]


def sequence(*shape):
    return T.tensor(shape=("T", *shape), dtype="float32")


def test_the_thread_that_has_a_unit_has_it_in_every_gate():
    gates = Buffer(np.dtype("float32"), (3, 4 * 10), "gates", current_origin())
    third_gate, count = compacted(Access(gates, 20, (40, 1)), (3, 10), 120, axis=1, kept=2)
    assert (third_gate.offset, third_gate.strides, count) == (4, (8, 1), 24)
    assert compacted(Access(gates, 21, (40, 1)), (3, 10), 120, axis=1, kept=2) is None


def test_an_elementwise_state_needs_no_barrier_and_its_inputs_are_loaded_steps_ahead():
    x = sequence(64, 300)
    [plan] = plans([x], [se.recur(lambda h, row: (h / 2 + row,) * 2, T.zeros_like(x[0]), x)[1]])
    assert (calls(plan), plan.kernel.resident_blocks) == ([], 0)
    loops = (each for each in statements_in(plan.kernel.function.body) if isinstance(each, ir.For))
    assert max(each.steps for each in loops) == 16


def test_neighbours_meet_once_a_step_in_a_block_or_across_the_grid():
    x = sequence(4096)
    last, _ = se.recur(lambda h, row: (T.tanh(h[::-1] + row), None), T.zeros_like(x[0]), x)
    [rows], [cooperative] = plans([x], [last], "rows"), plans([x], [last], "cooperative")
    assert (rows.kernel.blocks, set(calls(rows))) == (1, {"sync_block"})
    assert calls(cooperative).count("sync_grid") == cooperative.grid_barriers == 1


@pytest.mark.parametrize(("afterwards", "allreduces"), [(lambda s: 3 * s, 0), (T.tanh, 1)])
def test_a_sum_across_blocks_waits_until_after_the_loop_only_if_its_use_is_linear(afterwards, allreduces):
    x = sequence(1 << 17)

    def step(h, row):
        return (h := T.tanh(h + row)), afterwards(h.sum())

    [plan] = plans([x], [se.recur(step, T.zeros_like(x[0]), x)[1]])
    assert plan.kernel.blocks > 1
    assert (plan.allreduces, bool(plan.after)) == (allreduces, not allreduces)


def test_the_norm_of_a_hoisted_product_is_hoisted_too():
    x, w = sequence(4, 64), T.tensor(shape=(64, 4096), dtype="float32")

    def step(h, row):
        z = row @ w
        z = z - z.mean(-1, keepdims=True)
        return T.tanh(h + z / T.sqrt((z * z).mean(-1, keepdims=True))), h

    [plan] = plans([x, w], [se.recur(step, T.zeros((4, 4096), "float32"), x)[1]])
    assert calls(plan) == [] and "shuffle_xor" not in repr(plan.kernel.function.body)
