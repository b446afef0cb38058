"""Keys that hold both slices and indices cost as much as the part that they select."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_same
from tests.work import work_of


def test_slice_with_an_index_reads_only_the_slice(device):
    x, data = T.dmatrix("x"), np.arange(400_000.0).reshape(-1, 4)
    sums, _ = se.map(lambda t: x[t : t + 3, t % 4].sum(), [T.arange(8)])
    f = se.function([x], sums)
    assert_array_equal(f(data), [data[t : t + 3, t % 4].sum() for t in range(8)])
    assert f.stats.peak_bytes < 10_000


PAIR = np.int64([2, -1])
KEYS = {
    "slice, scalar": lambda t: np.s_[t : t + 3, t % 4, :2],
    "scalar, slice": lambda t: np.s_[-1 - t, t : t + 2, 1],
    "fixed slices": lambda t: np.s_[t, :2, -2:],
    "constant index": lambda t: np.s_[t : t + 2, None, 1, -1],
    "backwards": lambda t: np.s_[t + 4 : t : -2, t, 0],
    "slice, array": lambda t: np.s_[t : t + 3, PAIR + t, 0],
    "array, slice": lambda t: np.s_[PAIR + t, t : t + 2, :1],
    "arrays apart": lambda t: np.s_[PAIR[:, None], t + 3 : t : -1, PAIR + t],
    "between slices": lambda t: np.s_[:2, PAIR + t, t : t + 3],
}
WIDE_KEYS = {
    "whole axis between": lambda t: np.s_[t : t + 2, :, PAIR],
    "whole axis first": lambda t: np.s_[1:, PAIR, t : t + 2],
    "whole axis last": lambda t: np.s_[PAIR, t : t + 2, ::-1],
    "apart by nothing": lambda t: np.s_[t : t + 2, PAIR, None, t],
    "mask": lambda t: np.s_[t : t + 2, np.arange(7) % 3 == 0],
    "clamped to nothing": lambda t: np.s_[4 * t : 4 * t + 3, t],
}


def reading(key):
    def f(x):
        total, _ = se.recur(lambda total, t: (total + (x[key(t)] ** 2).sum(), None), 0.0, T.arange(3))
        return [total, se.grad(total, x)]

    return se.jit(f)


def writing(key, write):
    return se.jit(lambda x: se.recur(lambda x, t: (write(x[key(t)], 2 * x[key(t)]), None), x, T.arange(3))[0])


@pytest.mark.slow
@pytest.mark.parametrize("key", (KEYS | WIDE_KEYS).values(), ids=KEYS | WIDE_KEYS)
def test_reads_writes_and_gradients_are_numpys(key, device):
    data = np.arange(6 * 7 * 8.0).reshape(6, 7, 8)
    slope, doubled, tripled = np.zeros_like(data), data.copy(), data.copy()
    for t in range(3):
        np.add.at(slope, key(t), 2 * data[key(t)])
        doubled[key(t)] *= 2
        np.add.at(tripled, key(t), 2 * tripled[key(t)])

    def results(x, t):
        writes = [writing(key, write)(x) for write in (T.set_subtensor, T.inc_subtensor)]
        return [x[key(t)], se.map(lambda s: x[key(s)], [t[None]])[0][0], *reading(key)(x), *writes]

    total = sum((data[key(t)] ** 2).sum() for t in range(3))
    assert_same(se.jit(results)(data, 1), [data[key(1)], data[key(1)], total, slope, doubled, tripled])


@pytest.mark.slow
@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_a_step_does_the_same_work_in_an_array_of_any_size(key):
    def per_ten_steps(size):
        x, steps = T.dtensor3("x"), T.lvector("steps")

        def step(t, total, y):
            y = T.inc_subtensor(T.set_subtensor(y[key(t)], 1.0)[key(t + 1)], 2.0)
            return total + T.sin(x[key(t)]).sum(), y

        (total, y), _ = se.reduce(step, [steps], [0.0, x])
        f = se.function([x, steps], [y, se.grad(total, x)])
        few, many = (work_of(f, np.ones((size,) * 3), np.arange(count) % 3) for count in (10, 20))
        return many - few

    assert per_ten_steps(40) == per_ten_steps(10)


def test_a_slice_of_the_last_state_stores_no_history(compiled_device):
    f = se.jit(lambda h, n: se.scan(lambda h: h + 1, None, [h], n_steps=n)[0][-1, :3])
    assert_array_equal(f(np.zeros(64), 5000), [5000] * 3)
    assert f.stats.peak_bytes < 100_000


def test_one_row_of_the_last_state_stores_no_history(device):
    h0, n = T.dmatrix("h0"), T.lscalar("n")
    hs, _ = se.scan(lambda h: h + 1, None, [h0], n_steps=n)
    f = se.function([h0, n], hs[-1, 0])
    assert_array_equal(f(np.zeros((4, 64)), 5000), np.full(64, 5000))
    assert f.stats.peak_bytes < 100_000


def parts_of_last_row(hs, i):
    last = hs.shape[0] - 1
    return [
        hs[-1, i, 2],
        hs[last, i],
        hs[-1, :, i],
        hs[-1, PAIR],
        hs[-1, i : i + 2, None, PAIR],
        *tails(hs, i),
    ]


def tails(hs, i):
    return [hs[-1:], hs[-1:, i], hs[-1:, :2, PAIR], hs[-1:, PAIR, :, i], hs[None, -1:, ..., ::-1]]


def alternating(h, n):
    return se.scan(lambda h: 1 - h, None, [h], n_steps=n)[0]


def test_any_part_of_the_last_row_stores_no_history(device):
    f, h = se.jit(lambda h, n, i: parts_of_last_row(alternating(h, n), i)), np.arange(96.0).reshape(4, 8, 3)
    assert_same(f(h, 501, 1), parts_of_last_row(np.stack([1 - h]), 1))
    assert f.stats.peak_bytes < 50 * h.nbytes


def test_the_last_row_may_be_counted_from_the_number_of_steps(device):
    f, h = se.jit(lambda h, n: [(hs := alternating(h, n))[n - 1], hs[n - 1, 0]]), np.ones((4, 64))
    assert_same(f(h, 501), [1 - h, 1 - h[0]])
    assert f.stats.peak_bytes < 50 * h.nbytes


def test_parts_of_the_last_row_have_the_gradients_of_a_stored_history(device):
    def gradients(h, n, i):
        hs = alternating(h, n)
        return [se.grad(sum((y**2).sum() for y in parts_of_last_row(x, i)), h) for x in (hs, hs * 1)]

    assert_array_equal(*se.jit(gradients)(np.arange(96.0).reshape(4, 8, 3), 3, 1))


def test_a_loop_of_no_steps_has_an_empty_tail_and_no_last_row(device):
    h = np.ones((4, 8, 3))
    assert_same(se.jit(lambda h, n: tails(alternating(h, n), 1))(h, 0), tails(np.ones((0, 4, 8, 3)), 1))
    with pytest.raises(IndexError, match="index -1 is out of range for axis 0"):
        se.jit(lambda h, n: alternating(h, n)[-1, 0])(h, 0)


def test_an_empty_axis_is_safe_where_its_index_is_never_reached(device):
    def f(x, steps, j):
        step = lambda y, t: (T.set_subtensor(y[t : t + 2, j], x[t : t + 2, j]), x[:2, j].sum())  # noqa: E731
        return se.recur(step, x, steps)

    last, sums = se.jit(f)(np.zeros((9, 0)), np.arange(0), 5)
    assert (last.shape, sums.shape) == ((9, 0), (0,))
    with pytest.raises(IndexError, match=r"index 5 is out of range for axis 1 of an array of shape \(9, 0\)"):
        se.jit(f)(np.zeros((9, 0)), np.arange(1), 5)


def test_a_report_tells_of_the_slice_that_was_clamped(device):
    f = se.jit(lambda x, w: se.map(lambda t: x[t : t + 3, t % 4] @ w, [T.arange(8)])[0])
    with pytest.raises(se.ShapeError, match="step 7 of 8") as caught:
        f(np.ones((9, 4)), np.ones(3))
    assert "asked for [7:10] of the indexed part of `x`, which is (9,), so it was clamped to (2,)" in str(
        caught.value
    )
