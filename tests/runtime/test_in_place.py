"""Updating a part of a shared variable costs that part, and is as atomic as any other update."""

import _thread
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.executor.executable import CompiledProgram
from tests.work import work_of

SHAPE = (1500, 2, 4)


def fresh():
    return (np.arange(np.prod(SHAPE)) % 100).reshape(SHAPE).astype("float32")


def test_update_of_one_row_of_a_shared_variable_does_not_copy_the_rest(device):
    cache, at, row = se.shared(np.zeros((20_000, 16), "float32")), T.lscalar("at"), T.fvector("row")
    f = se.function([at, row], cache[:at].sum(), updates={cache: T.set_subtensor(cache[at], row)})
    assert [float(f(t, np.ones(16, "float32"))) for t in range(3)] == [0, 16, 32]
    assert device == "reference" or f.stats.peak_bytes < 100_000


def in_a_loop(x, t, step):
    return se.reduce(step, [T.arange(t, t + 3)], [x])[0]


def until_large(x, t):
    _, updates = se.scan(
        lambda i: ({x: T.inc_subtensor(x[t + i], 1)}, se.until(i >= 2)), [T.arange(SHAPE[0] - t)]
    )
    return updates[x]


WRITES = {
    "set": lambda x, t: T.set_subtensor(x[t], x[t - 1] + 1),
    "add": lambda x, t: T.inc_subtensor(x[-t], 2),
    "slice": lambda x, t: T.set_subtensor(x[t : 2 * t], x[:t] + 1),
    "add to a reversed slice": lambda x, t: T.inc_subtensor(x[3 * t : t : -2, 1:], 1),
    "repeated indices": lambda x, t: T.inc_subtensor(x[T.stack([t, -1, t])], x[:3]),
    "indices from floats": lambda x, t: T.inc_subtensor(x[x[t].argmax()], 1),
    "indices apart": lambda x, t: T.inc_subtensor(x[T.stack([t, 7]), :, [1, 2]], 1),
    "an index and a slice": lambda x, t: T.set_subtensor(x[t, :, 1:], t),
    "overlapping": lambda x, t: T.inc_subtensor(T.set_subtensor(T.inc_subtensor(x[t], 1)[3], 5)[2:5], 1),
    "flattened": lambda x, t: T.inc_subtensor(x.ravel()[t], 1).reshape(SHAPE),
}
WRITES_THAT_NEED_A_SPARE = {
    "twice": lambda x, t: T.set_subtensor((y := T.inc_subtensor(x[t], 1))[t + 1], y[t] * 2),
    "loop": lambda x, t: in_a_loop(x, t, lambda i, y: T.set_subtensor(y[i], y[i - 1] + 1)),
    "loop after a write": lambda x, t: in_a_loop(
        T.inc_subtensor(x[9], 1), t, lambda i, y: T.inc_subtensor(y[i : i + 2], 1)
    ),
    "no steps": lambda x, t: se.reduce(lambda i, y: T.inc_subtensor(y[i], 1), [T.arange(t - 2)], [x])[0],
    "until": until_large,
    "nested loops": lambda x, t: in_a_loop(
        x, t, lambda i, y: in_a_loop(y, i, lambda j, z: T.inc_subtensor(z[-j - 1, j % 2], 1))
    ),
    "ifelse": lambda x, t: se.ifelse(t > 1, T.inc_subtensor(x[t], 1), x),
    "either": lambda x, t: se.ifelse(t > 1, T.inc_subtensor(x[t], 1), T.set_subtensor(x[9999 * t - 9990], 7)),
    "where": lambda x, t: T.where(t > 1, T.inc_subtensor(x[t], 1), x),
}
ALL = WRITES | WRITES_THAT_NEED_A_SPARE
TIMES = (3, 1, 2, 3, 4)


def updating(write, *, reads_new=False, device=None, start=None, **options):
    x, t = se.shared(fresh() if start is None else start, **options), T.lscalar("t")
    new = write(x, t)
    return x, se.function([t], (new if reads_new else x)[: t + 2].sum(), updates={x: new}, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("write", ALL.values(), ids=ALL)
@pytest.mark.parametrize("reads_new", [False, True], ids=["reads old", "reads new"])
def test_values_are_those_of_a_copy_and_cost_follows_the_part(write, reads_new, compiled_device):
    x, f = updating(write, reads_new=reads_new)
    want, oracle = updating(write, reads_new=reads_new, device="reference")
    for t in TIMES:
        assert f(t) == oracle(t)
        assert f.stats.peak_bytes < 2000 or t == TIMES[0]
    np.testing.assert_array_equal(x.get_value(), want.get_value())


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_that_the_call_does_not_read_need_no_second_array(write):
    x, f = updating(write)
    address = x.get_value(borrow=True).ctypes.data
    for t in TIMES:
        f(t)
        assert f.stats.peak_bytes < 2000
    assert x.get_value(borrow=True).ctypes.data == address
    assert work_of(f, 3) < 500


@pytest.mark.parametrize("optimizer", ["None", "fast_compile", "fast_run"])
def test_several_variables_with_free_dims_that_read_each_other(optimizer, device):
    a, b, c = (se.shared(fresh() + n, shape=(None, 2, 4)) for n in range(3))
    t = se.shared(0)
    new_a = T.set_subtensor(a[t], b[t])
    updates = {
        a: new_a,
        t: t + 1,
        b: T.inc_subtensor(b[t + 1], a[t]),
        c: in_a_loop(c, t, lambda i, y: add_one(y, i)),
    }
    with se.config.change(optimizer=optimizer):
        f = se.function([], new_a[t].sum(), updates=updates)
    for rows in (1500, 1200, 5):
        want = [fresh()[:rows] + n for n in range(3)]
        for variable, value in zip((a, b, c, t), (*want, 0), strict=True):
            variable.set_value(value)
        for at in range(3):
            assert f() == want[1][at].sum()
            want[1][at + 1] += want[0][at]
            want[0][at] = want[1][at]
            want[2][at : at + 3] += 1
        np.testing.assert_array_equal([x.get_value() for x in (a, b, c)], want)


def add_one(x, t):
    return T.inc_subtensor(x[t], 1)


def after(*rows):
    want = fresh()
    np.add.at(want, list(rows), 1)
    return want


both_ways = pytest.mark.parametrize("reads_new", [False, True], ids=["reads old", "reads new"])


@both_ways
@pytest.mark.parametrize("hold", [lambda a: a, lambda a: a[1:], memoryview], ids=["array", "view", "buffer"])
def test_what_the_user_has_borrowed_and_the_variable_part_at_an_update(reads_new, hold, device):
    x, f = updating(add_one, reads_new=reads_new)
    f(1), f(1)
    held = np.asarray(hold(x.get_value(borrow=True)))
    f(2), f(2), f(2)
    np.testing.assert_array_equal(held, hold(after(1, 1)))
    np.testing.assert_array_equal(x.get_value(), after(1, 1, 2, 2, 2))
    held = np.asarray(hold(x.get_value(borrow=True)))
    f(3)
    held[...] = -1
    del held
    f(3)
    np.testing.assert_array_equal(x.get_value(), after(1, 1, 2, 2, 2, 3, 3))


@both_ways
def test_memory_that_the_user_has_lent_is_not_written(reads_new):
    both = np.stack([fresh(), fresh()])
    x, f = updating(add_one, reads_new=reads_new, start=both[0], borrow=True)
    f(1), f(1), f(1)
    np.testing.assert_array_equal(x.get_value(), after(1, 1, 1))
    np.testing.assert_array_equal(both[0], fresh())


@both_ways
def test_a_write_through_a_borrowed_array_lasts(reads_new):
    x, f = updating(add_one, reads_new=reads_new)
    f(1), f(1)
    x.get_value(borrow=True)[5] += 1
    f(1), f(1)
    np.testing.assert_array_equal(x.get_value(), after(1, 1, 1, 1, 5))


@both_ways
def test_a_call_that_fails_changes_nothing(reads_new, device):
    x, t = se.shared(fresh()), T.lscalar("t")
    new = add_one(x, t)
    chosen = T.arange(3)[(new if reads_new else x)[t, 0, 0].astype("int64") // 50 * 3]
    f = se.function([t], chosen, updates={x: new})
    for bad in (7, 9999, 8):
        f(1)
        with pytest.raises(se.ShapeError):
            f(bad)
    np.testing.assert_array_equal(x.get_value(), after(1, 1, 1))


def test_ctrl_c_in_a_loop_that_has_written_changes_nothing(compiled_device):
    x, n = se.shared(fresh()), T.lscalar("n")
    _, updates = se.scan(lambda: {x: add_one(x, 1)}, n_steps=n)
    f = se.function([n], updates=updates)
    f(1), f(1)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, _thread.interrupt_main).start()
        f(10**12)
    f(1)
    np.testing.assert_array_equal(x.get_value(), after(1, 1, 1))


def test_ctrl_c_while_a_patch_is_written_adds_nothing_twice(compiled_device):
    x, f = updating(add_one)
    f(1)
    run = CompiledProgram.run

    def run_and_interrupt(*args):
        run(*args)
        raise KeyboardInterrupt

    with mock.patch.object(CompiledProgram, "run", run_and_interrupt), pytest.raises(KeyboardInterrupt):
        x.get_value()
    np.testing.assert_array_equal(x.get_value(), after(1))


def test_functions_of_every_kind_and_device_take_turns_at_one_variable(compiled_device):
    x, t = se.shared(fresh()), T.lscalar("t")
    new = add_one(x, t)
    blind, reading = (se.function([t], output, updates={x: new}) for output in (None, new[t]))
    blind(1), reading(2)
    for f in (blind, reading, reading, blind, blind, reading):
        f(3)
        assert f.stats.peak_bytes < 2000
    others = [se.function([t], new[t], updates={x: new}, device=device) for device in ("cpu", "reference")]
    for f in others:
        f(4), reading(5), blind(6)
    np.testing.assert_array_equal(x.get_value(), after(1, 2, *[3] * 6, *[4, 5, 6] * 2))


@both_ways
def test_a_pickle_has_the_latest_value(reads_new):
    x, f = updating(add_one, reads_new=reads_new)
    f(1)
    y, g = pickle.loads(pickle.dumps((x, f)))
    g(2), f(3)
    np.testing.assert_array_equal([x.get_value(), y.get_value()], [after(1, 3), after(1, 2)])


@both_ways
def test_another_thread_never_sees_half_an_update(reads_new):
    x, count = se.shared(np.zeros((400, 1000), "int64")), se.shared(0)
    new = T.inc_subtensor(T.inc_subtensor(x[:20], 1)[-20:], -1)
    move = se.function([], new[0, 0] if reads_new else None, updates={x: new, count: count + 1})
    look = se.function([], [x.sum(), x[0, 0] - count])
    with ThreadPoolExecutor(2) as pool:
        movers = [pool.submit(lambda: [move() for _ in range(300)]) for _ in range(2)]
        while not all(mover.done() for mover in movers):
            assert look() == [0, 0] and x.get_value().sum() == 0
    assert x.get_value()[0, 0] == 600


def test_jit_applies_a_row_in_place():
    x = se.shared(fresh())
    f = se.jit(lambda t: {x: add_one(x, t)}, apply_updates=True)
    f(1), f(2)
    assert f.stats.peak_bytes < 2000
    np.testing.assert_array_equal(x.get_value(), after(1, 2))
