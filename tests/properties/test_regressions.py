"""Faults that generated programs have found, each cut down to its cause."""

import numpy as np
import pytest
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


@pytest.mark.parametrize("reduction", ["sum", "max", "argmax"])
@pytest.mark.parametrize(
    ("row", "axis"), [((2, 200, 2), 0), ((200, 200, 2), 0), ((2, 3, 64, 64), 1), ((1, 2, 200, 2), 1)]
)
def test_a_step_reduces_an_axis_of_its_row_that_comes_before_the_batch(row, axis, reduction, device):
    data = np.random.default_rng(0).normal(size=(3, *row))
    rows = [getattr(x, reduction)(axis) for x in data]

    def last(xs):
        start = T.zeros(rows[0].shape, "float64")
        return se.recur(lambda h, x: (h / 2 + getattr(x, reduction)(axis), None), start, xs)[0]

    with se.config.change(threads=3):
        np.testing.assert_allclose(se.jit(last)(data), rows[0] / 4 + rows[1] / 2 + rows[2], atol=1e-12)


@pytest.mark.parametrize(("value", "times"), [(2 - 2**63, 1), (2**62 + 3, 4)])
def test_the_remainder_of_a_huge_integer_bounds_a_slice(value, times, device):
    x, n = T.vector("x"), T.scalar("n", "int64")
    sums, _ = se.scan(lambda n_t: x[: n_t % 5 * times].sum(), [T.stack([n, n])])
    assert_array_equal(se.function([x, n], sums)(np.ones(20, "float32"), value), [value % 5 * times] * 2)
    assert len(x[: n % 5 * times].eval({x: np.ones(20, "float32"), n: value})) == value % 5 * times
