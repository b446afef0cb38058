"""A loop that is read only near its end stores only that end, whatever lies between."""

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T

ROW = np.arange(24.0).reshape(4, 6)
LONG = 3000


def test_one_row_of_the_last_state_stores_no_history(device):
    h0, n = T.dmatrix("h0"), T.lscalar("n")
    hs, _ = se.scan(lambda h: h + 1, None, [h0], n_steps=n)
    f = se.function([h0, n], hs[-1, 0])
    np.testing.assert_array_equal(f(np.zeros((4, 64)), 5000), np.full(64, 5000))
    assert device == "reference" or f.stats.peak_bytes < 100_000


def counted(h0, n):
    return se.scan(lambda h: h + 1, None, [h0], n_steps=n)[0]


def stopped(h0, n):
    return se.scan(lambda h: (h + 1, se.until(h[0, 0] + 1 >= n)), None, [h0], n_steps=10**12)[0]


def not_a_state(h0, n):
    return se.map(lambda t: h0 + t + 1, [T.arange(n)])[0]


def history(n):
    return ROW + np.arange(1, n + 1)[:, None, None]


def last_row(m, hs):
    batch_first = hs.swapaxes(0, 1)
    return [
        *(hs[:, 0][-1], hs[:, 1:, ::2][-1], hs[1:][-1], hs[::-1][0], hs[:, None][-1], hs.T[..., -1]),
        *(batch_first[:, -1], batch_first[[2, 0], -1], batch_first[:, -1:], hs[:, [3, 1]][-1]),
        *(hs.reshape(hs.shape[0], 24)[-1], (2 * hs + ROW).sum(2)[-1], m.concatenate([hs, -hs], 1)[-1]),
    ]


def last_rows(m, hs):
    return [
        *(hs[-2], hs[-3:], hs[-3:-1, 0], hs[:-1][-1], hs[::-1][:3], hs[:-5:-2], hs[[-1, -3]], hs[-4:][1]),
        *(hs[hs.shape[0] - 2], hs.swapaxes(0, 1)[1:, -2:], (hs[1:] * hs[:-1])[-1], hs[-20:].mean(0)),
    ]


def assert_all_close(got, want):
    for at, (actual, expected) in enumerate(zip(got, want, strict=True)):
        np.testing.assert_allclose(actual, expected, err_msg=f"read {at}", strict=True)


@pytest.mark.parametrize("loop", [counted, stopped, not_a_state])
@pytest.mark.parametrize("reads", [last_row, last_rows])
def test_reads_through_views_and_indices(reads, loop, device):
    f = se.jit(lambda h0, n: reads(T, loop(h0, n)))
    for n in (3, 4, 21, 40, 400 if device == "cuda" else LONG):
        assert_all_close(f(ROW, n), reads(np, history(n)))
    assert device == "reference" or f.stats.peak_bytes < 150 * ROW.nbytes


@pytest.mark.parametrize("optimizer", ["None", "fast_run"])
def test_a_length_that_is_known(optimizer):
    h0 = T.dmatrix("h0")

    def reads(m, hs):
        return [*last_row(m, hs), *last_rows(m, hs), hs[LONG - 2], hs[LONG - 3 :]]

    with se.config.change(optimizer=optimizer):
        f = se.function([h0], reads(T, counted(h0, LONG)))
    assert_all_close(f(ROW), reads(np, history(LONG)))
    assert f.stats.peak_bytes < 150 * ROW.nbytes


def test_a_tail_whose_length_is_an_argument(device):
    f = se.jit(lambda h0, n, k: [(hs := counted(h0, n))[-k:], hs[-k], hs[n - 2]])
    for n, k in [(5, 0), (5, 5), (5, -2), (2, 1), (400, 7)]:
        assert_all_close(f(ROW, n, k), [(hs := history(n))[-k:], hs[-k], hs[n - 2]])
    assert device == "reference" or f.stats.peak_bytes < 50 * ROW.nbytes


def test_tails_of_short_loops_are_short(device):
    def reads(hs):
        return [hs[-3:], hs[::-1][:2], hs[-100:-1], hs[1:][-1:]]

    f = se.jit(lambda h0, n: reads(counted(h0, n)))
    for n in range(5):
        assert_all_close(f(ROW, n), reads(history(n)))
    with pytest.raises(se.ShapeError):
        se.jit(lambda h0, n: counted(h0, n)[:, 0][-3])(ROW, 2)


def test_a_history_that_is_needed_whole_is_read_beside_one_that_is_not(device):
    def reads(hs, gs):
        return [(hs * gs)[-2], gs[0], gs[1:].sum(0), (gs[::-1] * gs)[-1]]

    f = se.jit(lambda h0, n: reads(counted(h0, n), not_a_state(2 * h0, n)))
    assert_all_close(f(ROW, 9), reads(history(9), history(9) + ROW))


def test_the_first_output_of_a_reversed_recur_and_the_tail_of_an_inner_loop(device):
    def build(h0, x):
        def step(h, x_t):
            new = counted(h, x.shape[0])[:, ::-1][-2][::-1] + x_t
            return new, new

        return se.recur(step, h0, x, reverse=True)[1][0]

    f, n = se.jit(build), 60
    np.testing.assert_array_equal(f(ROW, np.ones(n)), ROW + n * n)
    assert device == "reference" or f.stats.peak_bytes < 20 * ROW.nbytes


def test_gradients_are_those_of_the_rows_read(device):
    def gradient(h0, n):
        return se.grad((counted(h0, n).swapaxes(0, 1)[:, -3:] ** 2).sum(), h0)

    np.testing.assert_allclose(se.jit(gradient)(ROW, 7), 2 * history(7)[-3:].sum(0))


def test_threads_still_divide_the_rows_of_a_loop_with_a_ring():
    h0, n = T.tensor("h0", shape=(64, 128)), T.lscalar("n")
    with se.config.change(threads=2):
        f = se.function([h0, n], se.scan(lambda h: T.tanh(h) + 1, None, [h0], n_steps=n)[0][-3:])
    assert "each thread takes its own rows" in f.explain(np.zeros((64, 128), "float32"), 1000)
