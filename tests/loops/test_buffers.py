"""A carried array that each step changes in part is neither copied nor stored at every step."""

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from tests.numeric import check_gradient, draw
from tests.work import cost_of


def written(t, x_t, buffer):
    return T.set_subtensor(buffer[t], T.tanh(buffer[t] + x_t))


def read_after_its_write(t, x_t, buffer):
    buffer = T.inc_subtensor(buffer[t], x_t)
    return T.set_subtensor(buffer[t], T.tanh(buffer[t]))


def old_row_used_after_the_write(t, x_t, buffer):
    old, buffer = buffer[t : t + 1].sum(0) + buffer[t], T.set_subtensor(buffer[t], x_t)
    return T.set_subtensor(buffer[t], T.tanh(buffer[t] + old))


def old_window_used_after_the_write(t, x_t, buffer):
    old, buffer = buffer[t : t + 1], T.set_subtensor(buffer[t], x_t)
    return T.set_subtensor(buffer[t : t + 1], T.tanh(buffer[t : t + 1] + old))


def rows_under_a_mask(t, x_t, buffer):
    rows = T.stack([t, t])
    changed = se.ifelse(t >= 0, T.set_subtensor(buffer[rows], T.tanh(buffer[rows] + x_t)), buffer)
    return T.where(x_t > 0, changed, buffer)


def read_in_an_inner_loop(t, x_t, buffer):
    row, _ = se.map(lambda j: T.tanh(buffer[t, j] + x_t[j]), [T.arange(4)])
    return T.set_subtensor(buffer[t], row)


def written_in_an_inner_loop(t, x_t, buffer):
    def cell(j, buffer):
        return T.set_subtensor(buffer[t, j], T.tanh(buffer[t, j] + x_t[j]))

    return se.reduce(cell, [T.arange(4)], [buffer])[0]


STEPS = {
    "in a branch": lambda t, x_t, b: se.ifelse(x_t[0] > 0, written(t, x_t, b), b),
    "in the other branch": lambda t, x_t, b: se.ifelse(x_t[0] < 0, b, written(t, x_t, b)),
    "in both branches": lambda t, x_t, b: se.ifelse(
        t % 2, written(t, x_t, b), read_after_its_write(t, x_t, b)
    ),
    "in nested branches": lambda t, x_t, b: se.ifelse(
        t >= 0, se.ifelse(x_t[0] > 0, written(t, x_t, b), b), b
    ),
    "under where": lambda t, x_t, b: T.where(x_t[0] > 0, written(t, x_t, b), b),
    "under where, second": lambda t, x_t, b: T.where(x_t[0] < 0, b, written(t, x_t, b)),
    "under a mask of columns": lambda t, x_t, b: T.where(x_t > 0, read_after_its_write(t, x_t, b), b),
    "on both sides of where": lambda t, x_t, b: T.where(x_t > 0, written(t, x_t, b), written(t, -x_t, b)),
    "by a loop in a branch": lambda t, x_t, b: se.ifelse(x_t[0] > 0, written_in_an_inner_loop(t, x_t, b), b),
    "read after its write": read_after_its_write,
    "old row used after the write": old_row_used_after_the_write,
    "old window used after the write": old_window_used_after_the_write,
    "window at a position from the data": lambda t, x_t, b: old_window_used_after_the_write(
        t + (x_t[0] > 99), x_t, b
    ),
    "rows under a mask": rows_under_a_mask,
    "read in an inner loop": read_in_an_inner_loop,
    "written in an inner loop": written_in_an_inner_loop,
}


def filled(step, x, start=None):
    return se.reduce(step, [T.arange(x.shape[0]), x], [T.zeros_like(x) if start is None else start])[0]


def gradient_of(step):
    x = T.tensor("x", shape=("T", 4), dtype="float64")
    return se.function([x], se.grad((filled(step, x) ** 2).sum(), x))


@pytest.mark.parametrize("step", STEPS)
def test_a_buffer_has_a_gradient_of_linear_memory(step, device):
    f, data = gradient_of(STEPS[step]), np.full((400 if device == "cpu" else 50, 4), 0.5)
    np.testing.assert_allclose(f(data), 2 * np.tanh(data) / np.cosh(data) ** 2)
    assert device == "reference" or f.stats.peak_bytes < 20 * data.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS)
def test_a_buffer_and_its_gradient_take_linear_work(step):
    f = gradient_of(STEPS[step])
    short, long = (cost_of(f, *draw(0, (steps, 4))).work for steps in (100, 1000))
    assert long < 12 * short


@pytest.mark.parametrize("step", STEPS)
def test_steps_that_take_different_sides_have_the_right_derivatives(step):
    check_gradient(lambda x, start: filled(STEPS[step], x, start), *draw(1, (4, 4), (4, 4)))


def test_a_table_written_in_nested_loops_has_a_gradient_of_linear_memory(device):
    """The cheapest path through a grid, as in dynamic time warping. Its gradient marks that path."""
    cost, n = T.dmatrix("cost"), 100 if device == "cpu" else 30

    def row(i, table):
        def cell(j, table):
            best = T.minimum(table[i, j + 1], table[i + 1, j])
            return T.set_subtensor(table[i + 1, j + 1], cost[i, j] + best)

        return se.reduce(cell, [T.arange(n)], [table])[0]

    start = np.full((n + 1, n + 1), 1e9)
    start[0, 1] = 0
    table, _ = se.reduce(row, [T.arange(n)], [T.as_tensor(start)])
    f, data = se.function([cost], se.grad(table[-1, -1], cost)), np.random.default_rng(0).random((n, n))
    for i, j in np.ndindex(n, n):
        start[i + 1, j + 1] = data[i, j] + min(start[i, j + 1], start[i + 1, j])
    assert (f(data) * data).sum() == pytest.approx(start[-1, -1])
    assert device == "reference" or f.stats.peak_bytes < 20 * data.nbytes
    assert cost_of(f, data).work < 40 * data.size


def triangle(x, columns):
    def row(i, table):
        def cell(j, table):
            return T.set_subtensor(table[i, j], T.tanh(table[i - 1, j] * table[i, j - 1] + x[i, j]))

        return se.reduce(cell, [columns(i, x.shape[0])], [table])[0]

    return se.reduce(row, [T.arange(1, x.shape[0])], [T.cos(x)])[0]


COLUMNS = {
    "below the diagonal": lambda i, n: T.arange(i),
    "above it": lambda i, n: T.arange(i, n),
    "in a band": lambda i, n: T.arange(T.maximum(i - 2, 0), T.minimum(i + 3, n)),
}


@pytest.mark.parametrize("columns", COLUMNS)
def test_inner_loops_of_changing_length_store_no_history_of_the_table(columns):
    check_gradient(lambda x: triangle(x, COLUMNS[columns]), *draw(2, (5, 5)))
    x, [data] = T.dmatrix("x"), draw(2, (100, 100))
    work, peak_bytes = cost_of(se.function([x], se.grad(triangle(x, COLUMNS[columns]).sum(), x)), data)
    assert work < 60 * data.size and peak_bytes < 20 * data.nbytes


def test_rows_added_to_a_float16_buffer_are_rounded_once_and_cost_only_themselves(device):
    start, ids = T.matrix("start", "float16"), T.lmatrix("ids")
    table, _ = se.reduce(lambda i, table: T.inc_subtensor(table[i], 1), [ids], [start])
    f, data = se.function([start, ids], table), np.full((1000, 2), 2048, "float16")
    tokens = np.tile([0, -1, 0, 3, 999, 0, 0], (50, 1))
    np.testing.assert_array_equal(f(data, tokens)[[0, 1, 3, 999], 0], [2248, 2048, 2048, 2148])
    assert cost_of(f, data, tokens).work < 5 * data.size


@pytest.mark.parametrize("steps", [0, 1, 64, 67])
def test_every_fourth_state_is_returned_where_the_loop_stored_it(steps, compiled_device):
    xs, [data] = T.dmatrix("xs"), draw(0, (steps, 600))
    _, states = se.recur(lambda h, x: (T.tanh(h + x), h), T.zeros(600, "float64"), xs)
    f, of_all = se.function([xs], states[::4]), se.function([xs], states, device="reference")
    first, second = f(data), f(-data)
    np.testing.assert_allclose([first, -second], [of_all(data)[::4]] * 2, atol=1e-12)
    assert cost_of(f, data).peak_bytes < (steps // 4 + 5) * 600 * 8
