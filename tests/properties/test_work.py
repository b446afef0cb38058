"""The counter of work, on programs whose work is known."""

import numpy as np

import scanengine as se
import scanengine.tensor as T
from tests.work import work_of


def test_a_kernel_counts_its_points_and_a_product_its_multiplications():
    assert work_of(se.jit(T.tanh), np.ones((30, 7))) == 30 * 7
    assert work_of(se.jit(T.matmul), np.ones((30, 20)), np.ones((20, 10))) == 30 * 20 * 10


def test_a_loop_counts_the_steps_that_it_runs():
    start, limit = T.dvector("start"), T.dscalar("limit")
    hs, _ = se.scan(lambda h: (h + 1, se.until(h[0] >= limit)), None, [start], n_steps=10**6)
    f = se.function([start, limit], hs[-1], device="reference")
    per_step = (work_of(f, np.zeros(500), 30) - work_of(f, np.zeros(500), 10)) / 20
    assert 500 <= per_step < 3 * 500


def test_a_branch_counts_only_when_it_is_taken():
    x, start = T.dvector("x"), T.dvector("start")
    last, _ = se.reduce(lambda x_t, h: se.ifelse(x_t > 0, T.sin(h[:, None] * h).sum(0), h), [x], [start])
    f = se.function([x, start], last)
    never, twice = (work_of(f, np.float64(signs), np.ones(100)) for signs in ([-1, -1, -1], [1, -1, 1]))
    assert never < 100**2
    assert (twice - never) // 100**2 == 2
