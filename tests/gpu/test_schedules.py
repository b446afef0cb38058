"""Each schedule against the reference. On the stand-in driver, a race or a stray access fails the call."""

import contextlib
import ctypes
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given

import scanengine as se
import scanengine.tensor as T
from benchmarks.gpu_cells import GATED, Cell
from scanengine.gpu import backend
from scanengine.gpu.device import open_device
from scanengine.gpu.schedules import only
from tests.properties import claims
from tests.properties.shrinking import verify
from tests.properties.strategies import programs
from tests.properties.test_properties import examples

pytestmark = pytest.mark.cuda

IN_ONE_KERNEL = ["rows", "cooperative"]
SCHEDULES = [*IN_ONE_KERNEL, "launches"]


def strategies(f, *arguments):
    return re.findall(r"steps \(.*?\): ((?:rows|cooperative|launches): .*)", f.explain(*arguments))


def schedules(f, *arguments):
    return [each.partition(":")[0] for each in strategies(f, *arguments)]


def assert_close(found, expected, tolerance=2e-5):
    for a, b in zip(found, expected, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max(initial=0))


def compare(inputs, outputs, schedule, *calls):
    """Compile for `schedule`, check each call against the reference, and return the function."""
    f, reference = (se.function(inputs, outputs, device=device) for device in ("cuda", "reference"))
    with only(schedule):
        for arguments in calls:
            assert schedule in schedules(f, *arguments)
            assert_close(f(*arguments), reference(*arguments))
    return f


def normal(*shape):
    return (np.random.default_rng(sum(shape)).normal(size=shape) / 3).astype("float32")


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("cell", [*GATED, "garch", "hmm"])
def test_training_matches_the_reference(cell, schedule):
    workload = Cell(cell, hidden=22, batch=5)  # which blocks and tiles do not divide
    f, reference = (workload.function(device, trains=True) for device in ("cuda", "reference"))
    launches = []
    with only(schedule):
        for arguments in map(workload.arguments, (3, 8)):
            assert_close(f(*arguments), reference(*arguments))
            launches.append(f.stats.launches)
    never_meets = (cell, schedule) == ("garch", "cooperative")  # the series of a batch are independent
    assert schedules(f, *arguments) == ["rows" if never_meets else schedule] * 2
    assert (launches[0] == launches[1]) == (schedule != "launches")


@pytest.mark.parametrize(
    ("schedule", "hidden", "batch"), [("rows", 20, 2), ("cooperative", 32, 19), ("launches", 24, 3)]
)
def test_float16_training_matches_the_reference(schedule, hidden, batch):
    workload = Cell("gru", hidden, batch, "float16")
    f, arguments = workload.function("cuda", trains=True), workload.arguments(3)
    with only(schedule):
        assert_close(f(*arguments), workload.function("reference", trains=True)(*arguments), 4e-3)
    assert schedules(f, *arguments) == [schedule] * 2


@pytest.mark.parametrize("schedule", SCHEDULES)
@examples(quick=2, long=300)
@given(programs(work=20_000, effort=40))
def test_generated_recurrences_match_numpy(schedule, program):
    with only(schedule):
        verify(partial(claims.equals_numpy, device="cuda"), program)


def recurrence(hidden, *, batch="B"):
    x, h0 = T.tensor(shape=("T", batch, hidden)), T.tensor(shape=(batch, hidden))
    return x, h0, se.shared(normal(hidden, hidden))


@pytest.mark.parametrize("schedule", IN_ONE_KERNEL)
def test_lengths_mask_the_steps_of_any_batch(schedule):
    (x, h0, u), lengths = recurrence(24), T.tensor(shape=("B",), dtype="int64")

    def step(t, x_t, h):
        return T.where((t < lengths)[:, None], T.tanh(x_t + h @ u), h)

    hs, _ = se.scan(step, [T.arange(x.shape[0]), x], [h0])
    calls = [(normal(4, n, 24), normal(n, 24), np.arange(n) % 5) for n in (3, 37, 2, 0)]
    f = compare([x, h0, lengths], [hs[-1], se.grad(hs[-1].sum(), h0)], schedule, *calls)
    assert schedule == "rows" or all("; 1 grid barrier" in each for each in strategies(f, *calls[0]))


@pytest.mark.parametrize("schedule", IN_ONE_KERNEL)
def test_until_stops_every_block_at_the_same_step(schedule):
    _, h0, u = recurrence(24, batch=4)
    limit = T.scalar()

    def step(h, clock):
        return [T.tanh(h @ u + 1), clock + 1 + (h * h).mean()], se.until(clock > limit)

    (hs, _), _ = se.scan(step, outputs_info=[h0, T.zeros(())], n_steps=1000)
    f = compare([h0, limit], [hs], schedule, *((normal(4, 24), bound) for bound in (-1, 5, 60)))
    assert 32 < len(f(normal(4, 24), 60)[0]) < 62
    assert f.stats.launches < 10


@pytest.mark.parametrize("schedule", IN_ONE_KERNEL)
def test_a_guard_stops_every_block_and_names_the_step(schedule):
    (x, h0, u), table = recurrence(24, batch=4), T.vector()

    def step(x_t, h):
        return T.tanh(h @ u) + table[(x_t[0, 0] + 0 * h[0, 0]).astype("int64")]

    hs, _ = se.scan(step, [x], [h0])
    good = (np.ones((6, 4, 24), "float32"), normal(4, 24), normal(3))
    f = compare([x, h0, table], [hs], schedule, good)
    bad = good[0].copy()
    bad[4] = 7
    with pytest.raises(se.ShapeError, match="7") as caught:
        f(bad, *good[1:])
    assert (caught.value.phase, caught.value.step) == ("runtime", 4)
    assert np.isfinite(f(*good)).all()


@pytest.mark.parametrize("schedule", IN_ONE_KERNEL)
def test_a_branch_is_taken_by_every_block(schedule):
    x, h0, u = recurrence(24, batch=4)
    hs, _ = se.scan(lambda x_t, h: se.ifelse(h.sum() > 0, -abs(h @ u), abs(h[::-1, ::-1] + x_t)), [x], [h0])
    compare([x, h0], [hs], schedule, (normal(6, 4, 24), normal(4, 24)))


@pytest.mark.parametrize("schedule", IN_ONE_KERNEL)
def test_state_passes_from_one_range_of_steps_to_the_next(schedule, monkeypatch):
    monkeypatch.setattr("scanengine.gpu.schedules.MOST_RANGE_STEPS", 7)
    x, h0, u = recurrence(12, batch=6)
    (hs, _), _ = se.scan(lambda x_t, h, c: [T.tanh(h @ u + c), c / 2 + x_t], [x], [h0, h0])
    f = compare([x, h0], [hs[-1]], schedule, (normal(7, 6, 12), normal(6, 12)))
    in_one_range = f.stats.launches
    compare_to = se.function([x, h0], [hs[-1]], device="reference")
    assert_close(f(normal(17, 6, 12), normal(6, 12)), compare_to(normal(17, 6, 12), normal(6, 12)))
    assert f.stats.launches == in_one_range + 2


def test_idle_threads_do_not_load_ahead_what_another_thread_wrote():
    start = T.tensor(shape=(2, 9, "D"))
    states = [{"initial": start, "taps": [-2, -1]}]
    ys, _ = se.scan(lambda older, h: T.sigmoid(older) * older, outputs_info=states, n_steps=23, checkpoint=2)
    compare([start], [se.grad(ys.sum(), start)], "rows", *((normal(2, 9, n),) for n in (1, 3)))


def test_long_loops_of_launches_replay_a_graph_in_both_directions():
    x, h0, u = recurrence(12, batch=6)
    hs, _ = se.scan(lambda x_t, h: T.tanh(x_t + h @ u), [x], [h0])
    calls = [(normal(steps, 6, 12), normal(6, 12)) for steps in (64, 83, 5)]
    f = compare([x, h0], [hs, se.grad(hs.sum(), x)], "launches", *calls)
    assert all("CUDA graph" in each for each in strategies(f, *calls[0]))


@pytest.mark.usefixtures("stand_in")
def test_the_driver_sees_as_many_launches_however_long_the_loop():
    workload, count = Cell("lstm", 16, 3), ctypes.CDLL("libcuda.so.1").cudasimLaunchCount
    f, seen = workload.function("cuda", trains=True), []
    for steps in (2, 30):
        before = count()
        f(*workload.arguments(steps))
        seen.append(count() - before)
    assert seen[0] == seen[1]


def test_a_loop_is_planned_for_the_sizes_of_the_call():
    x = T.matrix()
    ys, _ = se.scan(lambda x_t, total: total / 2 + x_t - total.mean(), [x], [T.zeros_like(x[0])])
    f, reference = (se.function([x], [ys], device=device) for device in ("cuda", "reference"))
    for shape, schedule in {(2, 5): "rows", (3, 6): "rows", (2, 100_000): "cooperative"}.items():
        assert_close(f(normal(*shape)), reference(normal(*shape)))
        assert schedules(f, normal(*shape)) == [schedule]


def test_any_sizes_are_served_once_many_have_been_planned_for(monkeypatch):
    monkeypatch.setattr("scanengine.gpu.backend._MOST_PLANS", 1)
    x = T.tensor(shape=("T", "B", "H"))
    ys, _ = se.scan(lambda x_t, h: h / 2 + x_t - h.mean(-1, keepdims=True), [x], [T.zeros_like(x[0])])
    f, reference = (se.function([x], [ys], device=device) for device in ("cuda", "reference"))
    for shape in [(3, 20, 20), (3, 2, 5), (3, 70, 3), (2, 3, 300), (2, 0, 40)]:
        assert_close(f(normal(*shape)), reference(normal(*shape)))


def test_a_call_does_not_wait_while_another_size_compiles(monkeypatch):
    x = T.tensor(shape=("T", "H"))
    ys, _ = se.scan(lambda x_t, h: h / 2 + x_t, [x], [T.zeros_like(x[0])])
    f = se.function([x], ys, device="cuda")
    f(normal(3, 2))
    expected = f(small := normal(3, 5))  # the width is now free, and has a plan up to 16
    began, may_end, compiled = threading.Event(), threading.Event(), backend._compiled

    def slowly(*arguments):
        began.set()
        may_end.wait()
        return compiled(*arguments)

    monkeypatch.setattr(backend, "_compiled", slowly)
    with ThreadPoolExecutor(2) as pool:
        try:
            wide = pool.submit(f, normal(3, 40))
            assert began.wait(60)
            np.testing.assert_array_equal(pool.submit(f, small).result(60), expected)
        finally:
            may_end.set()
        assert wide.result().shape == (3, 40)


@contextlib.contextmanager
def limited(**limits):
    device = open_device(0)
    real, device.limits = device.limits, device.limits._replace(**limits)
    try:
        yield
    finally:
        device.limits = real


@pytest.mark.parametrize(
    ("hidden", "limits", "expected"),
    [
        (128, {}, "^rows: .* bytes of shared memory"),
        (256, {}, "^cooperative: .* 1 grid barrier"),
        (256, {"multiprocessors": 1}, "^launches: .*the weights do not fit 1 blocks"),
    ],
)
def test_the_choice_follows_the_limits_of_the_device(hidden, limits, expected):
    x, h0, u = recurrence(hidden, batch=2)
    hs, _ = se.scan(lambda x_t, h: T.tanh(x_t + h @ u), [x], [h0])
    with limited(**limits):
        f = se.function([x, h0], hs, device="cuda")
        [strategy] = strategies(f, normal(3, 2, hidden), normal(2, hidden))
    assert re.search(expected, strategy)


def test_a_grid_that_the_driver_cannot_keep_resident_is_not_launched(monkeypatch):
    monkeypatch.setattr("scanengine.gpu.device.LoadedModule.resident_blocks", lambda *arguments: 1)
    x, h0, u = recurrence(24, batch=4)
    hs, _ = se.scan(lambda x_t, h: T.tanh(x_t + h @ u), [x], [h0])
    f, arguments = se.function([x, h0], [hs], device="cuda"), (normal(3, 4, 24), normal(4, 24))
    with only("cooperative"):
        assert_close(f(*arguments), se.function([x, h0], [hs], device="reference")(*arguments))
    assert re.search("^launches: .*resident blocks, and 1 fit", strategies(f, *arguments)[0])


def test_ctrl_c_ends_a_long_loop_between_ranges(run_python):
    source = """
import signal
n, total = T.scalar(dtype="int64"), se.shared(np.float32(1))
hs, _ = se.scan(lambda h: h / 2 + 1, outputs_info=[total], n_steps=n)
f = se.function([n], updates=[(total, hs[-1])], device="cuda")
f(1)
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.3)
try:
    f(10**13)
except KeyboardInterrupt:
    f(1)
    print(total.get_value())
"""
    assert run_python(source) == "1.75\n"


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("steps", [40, 128], ids=["one by one", "graphs"])
def test_the_host_waits_only_when_it_has_queued_much_work(monkeypatch, steps):
    def waits():
        h, count = T.tensor(shape=(4096,)), ctypes.CDLL("libcuda.so.1").cudasimWaitCount
        f = se.function([h], se.recur(lambda h, _: (-h, None), h, length=steps)[0], device="cuda")
        before = count()
        with only("launches"):
            f(np.ones(4096, "float32"))
        return count() - before

    assert waits() == 1
    monkeypatch.setattr("scanengine.gpu.assemble._WORK_PER_MICROSECOND", 1)  # a step then takes 12 ms
    assert steps // 16 <= waits() <= steps // 4


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(("weakened", "memory"), [("GRID", "global"), ("BLOCK", "shared")])
def test_a_missing_barrier_would_be_noticed(weakened, memory, run_python):
    source = f"""
from scanengine.gpu.persistent import barriers
from scanengine.gpu.schedules import only
from benchmarks.gpu_cells import Cell
between, Barrier = barriers._between, barriers.Barrier
barriers._between = lambda *uses: Barrier((needed := between(*uses)) - (needed is Barrier.{weakened}))
workload = Cell("gru", hidden=22, batch=5)
try:
    with only("cooperative"):
        workload.function("cuda", trains=False)(*workload.arguments(3))
except RuntimeError as error:
    print(error)
"""
    assert f"race on {memory}" in run_python(source)
