"""States and updates, against NumPy loops."""

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_close, assert_same, check_gradient, draw, run


def test_step_that_widens_the_state_dtype_is_refused(device):
    """A float32 state fed float64 results is an error, never a silent cast."""

    def cumsum_along(xs, start):
        x = T.matrix("x", dtype=xs.dtype.name)
        h0 = T.vector("h0", dtype=start.dtype.name)
        h, _ = se.scan(lambda x_t, h: h + x_t, sequences=[x], outputs_info=[h0])
        return se.function([x, h0], h)(xs, start)

    xs, start = draw(9, (4, 2), (2,))
    narrow = xs.astype("float32")
    want = start + np.cumsum(narrow, axis=0, dtype="float64")
    assert_close([cumsum_along(narrow, start)], [want])
    with pytest.raises((TypeError, ValueError)):
        cumsum_along(xs, start.astype("float32"))


def test_shared_update_inside_a_loop_carries_across_calls(device):
    """Each step sees earlier updates, which last only if given to function()."""
    x = T.matrix("x", dtype="float64")
    load = se.shared(np.zeros(3, dtype="float64"))

    def step(x_t):
        pick = T.argmax(x_t - load)
        return pick, {load: T.inc_subtensor(load[pick], 0.5)}

    picks, updates = se.scan(step, sequences=[x])
    dry_run = se.function([x], picks)
    commit = se.function([x], picks, updates=updates)
    (xs,) = draw(13, (5, 3))
    tally = np.zeros(3)
    for _ in range(2):
        before, want = tally.copy(), []
        for x_t in xs:
            want.append(np.argmax(x_t - tally))
            tally[want[-1]] += 0.5
        assert_close([dry_run(xs), load.get_value()], [want, before])
        assert_close([commit(xs), load.get_value()], [want, tally])


def test_outputs_that_repeat_alias_swap_or_pass_through(device):
    def build(x, a, b, w):
        def step(x_t, a, b, idle, count, w):
            mixed = a * x_t + w
            return [b, mixed, idle, count + 1, mixed, mixed, x_t, a, w]

        return se.scan(step, x, [a, b, a, np.int8(126), *[None] * 5], w)[0]

    x, a, b, w = arrays = draw(1, (3, 2), 2, 2, 2)
    rows, idle = [], a
    for x_t in x:
        mixed = a * x_t + w
        rows.append([b, mixed, idle, mixed, mixed, x_t, a, w])
        a, b = b, mixed
    got = run(build, *arrays)
    assert_same(got.pop(3), np.int8([127, -128, -127]))
    assert_same(got, list(np.swapaxes(rows, 0, 1)))
    check_gradient(build, *arrays, order=1)


def test_one_variable_as_sequence_state_and_non_sequence():
    def build(x):
        def step(row, same_row, h, same_h, whole):
            return [T.tanh(h * row + whole), same_h * same_row + x]

        return se.scan(step, [x, x], [x, x], x)[0]

    check_gradient(build, *draw(2, 3))


def test_a_state_that_is_overwritten_unread():
    check_gradient(lambda x, h: se.scan(lambda x_t, _: x_t * 2, x, h)[0], *draw(3, (3, 2), 2))


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
def test_a_python_number_state_takes_the_dtype_of_the_step(dtype):
    def build(x):
        def step(x_t, total, smooth, of_both, count):
            return [total + x_t, smooth * 2 + total, of_both + smooth, count + 1]

        return se.scan(step, x, [0, 0, 0, 0])[0]

    want = [np.array(each, dtype) for each in ([1, 3, 6], [0, 1, 5], [0, 0, 1])]
    assert_same(run(build, np.array([1, 2, 3], dtype)), [*want, [1, 2, 3]])


def test_a_state_that_is_still_weak_does_not_widen_the_others():
    def build(x):
        return se.scan(lambda x_t, rate, h: [rate * 0.5, h + rate * x_t], x, [1, 0])[0][1]

    assert_same(run(build, np.float32([1, 2, 4])), np.float32([1, 2, 3]))


def test_a_narrower_result_is_cast_up():
    assert_same(run(lambda x: se.scan(lambda x_t, _: x_t, x, np.float64(0))[0], np.int8([1, 2])), [1.0, 2.0])


def test_temporaries_may_change_shape():
    def build(x):
        return se.scan(lambda t, h: h + (x[:t] ** 2).sum() * T.ones(t).sum(), T.arange(4), 0.0)[0]

    assert_same(run(build, np.array([1.0, 2, 3])), [0.0, 1, 11, 53])
    check_gradient(build, *draw(4, 3))


def test_a_buffer_filled_row_by_row():
    def build(x):
        def step(t, buffer):
            return T.set_subtensor(buffer[t], T.sin(buffer[t - 1]) + x[t])

        return se.foldl(step, T.arange(x.shape[0]), T.zeros_like(x))[0]

    check_gradient(build, *draw(5, (4, 2)))


@pytest.mark.parametrize("as_pairs", [False, True])
def test_updates_apply_together_and_are_seen_by_later_steps(as_pairs):
    a, b = se.shared(0), se.shared(1)

    def step(listed):
        updates = {a: b, b: listed + b}
        return (list(updates.items()) if as_pairs else updates), a

    seen, updates = se.scan(step, non_sequences=a, n_steps=6)
    assert se.function([], seen, updates=updates)().tolist() == [0, 1, 1, 2, 3, 5]
    assert (a.get_value(), b.get_value()) == (8, 13)


def test_a_value_made_before_the_loop_keeps_the_old_shared_value():
    w = se.shared(1)
    before = w * 10
    assert se.scan(lambda: (before + w, {w: w + 1}), n_steps=3)[0].eval().tolist() == [11, 12, 13]


def test_updates_of_an_inner_loop_pass_through_the_outer():
    count = se.shared(0)
    seen, updates = se.scan(lambda: se.scan(lambda: (count, {count: count + 1}), n_steps=2), n_steps=2)
    assert se.function([], seen, updates=updates)().tolist() == [[0, 1], [2, 3]]
    assert count.get_value() == 4


def test_a_gradient_flows_through_updates():
    w = se.shared(np.float64(3))
    squares, updates = se.scan(lambda: (w, {w: w * w}), n_steps=2)
    assert se.grad(squares.sum() + updates[w], w).eval() == 1 + 2 * 3 + 4 * 3**3


def test_folds():
    def digits(x_t, number):
        return [10 * number + x_t, -x_t]

    def build(x):
        ends = [fold(digits, x, [0, None])[0] for fold in (se.foldl, se.foldr, se.reduce)]
        return [*ends[0], *ends[1], *ends[2], se.map(lambda x_t, k: x_t * k, x, 2)[0]]

    assert_same(run(build, [1, 2, 3]), [123, -3, 321, -1, 123, -3, [2, 4, 6]])
