"""Faults that generated programs have found, each cut down to its cause."""

import numpy as np
from numpy.testing import assert_array_equal

import scanengine as se
import scanengine.tensor as T


def test_an_invariant_branch_inside_a_step_is_lazy(device):
    x, i = T.vector("x"), T.scalar("i", "int64")
    ys, _ = se.scan(lambda x_t: se.ifelse(i < x.shape[0], x[i], x_t), [x])
    f = se.function([x, i], ys)
    assert_array_equal(f([1, 2], 5), [1, 2])
    assert_array_equal(f([1, 2], 1), [2, 2])


def test_an_integer_that_overflows_bounds_a_slice_by_its_wrapped_value(device):
    x, n = T.vector("x"), T.scalar("n", "int32")
    bound, part = se.function([x, n], [n * n % 5, x[: n * n % 5]])(np.ones(9, "float32"), 100_001)
    assert bound == len(part) == (100_001**2 - 2**33) % 5


def test_a_truncated_gradient_reaches_an_initial_row_that_the_last_step_reads(device):
    start = T.vector("start")
    states, _ = se.scan(
        lambda a, b: a + b,
        outputs_info=[{"initial": start, "taps": [-3, -1]}],
        n_steps=2,
        truncate_gradient=1,
    )
    assert_array_equal(se.grad(states[-1], start).eval({start: [1, 2, 3]}), [0, 1, 0])


def test_work_that_two_untaken_branches_share_adds_no_nan_to_the_gradient(device):
    x = T.dvector("x")

    def step(h, x_t):
        root = T.sqrt(x_t)
        h = se.ifelse(x_t > 0.2, h * root, h)
        return se.ifelse(x_t > 0.6, h * root, h), None

    last, _ = se.recur(step, T.ones((), "float64"), x)
    assert_array_equal(se.grad(last, x).eval({x: [-1.0, 4.0]}), [0, 1])
