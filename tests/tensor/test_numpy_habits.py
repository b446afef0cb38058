import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_like_numpy, assert_same, check_gradient, draw, run


def test_joining_and_kronecker_products():
    def expression(m, a, v, s):
        stacks = [m.vstack([a, v]), m.vstack((s, 2.0)), m.hstack([v, s, v]), m.hstack([a, a[:, :1]])]
        return [*stacks, m.kron(a, a.T), m.kron(v, a), m.kron(s, v), m.array([[s, 1], [0, s]])]

    assert_like_numpy(expression, *draw(0, (2, 3), 3, ()))


@pytest.mark.parametrize("count", [0, 1, 2, 7])
def test_linspace(count):
    def expression(m, low, high, n):
        others = m.linspace(low, 3, n, False, axis=-1), m.linspace(-2.5, 9, n, dtype="int32")
        return [m.linspace(low, high, n), *others]

    assert_like_numpy(expression, *draw(1, (2, 1), 3), np.int64(count))


def test_linspace_of_numbers_has_the_default_dtype_and_ends_exactly():
    assert_same(T.linspace(0, T.pi, 50).eval(), np.linspace(0, np.pi, dtype="float32"))
    assert T.linspace(0.1, 0.7, 23, dtype="float64").eval()[-1] == 0.7


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_functions_that_look_out_for_nan(dtype):
    def expression(m, x):
        near = [m.isclose(x, x.T), m.isclose(x, x + 0.01, 0.1, 0, True), m.isclose(x, m.inf)]
        sums = [f(x, axis) for f in (m.nansum, m.nanmean) for axis in (0, 1)]
        return [*near, *sums, m.nan_to_num(x), m.nan_to_num(x, nan=1, posinf=2, neginf=3), x * m.nan]

    assert_like_numpy(expression, np.array([[np.nan] * 3, [np.inf, 0, 2], [-np.inf, 2, np.nan]], dtype))


def test_integers_have_no_nan():
    assert_like_numpy(
        lambda m, x: [m.nansum(x), m.nanmean(x), m.nan_to_num(x), m.isclose(x, x[::-1], 0, 1)],
        np.uint8([1, 2]),
    )


def test_a_missing_value_has_no_gradient():
    def build(x):
        return [se.grad(y, x) for y in (T.nansum(x), T.nanmean(x), T.nan_to_num(x).sum())]

    slopes = np.array([1.0, 0, 1])
    assert_same(run(build, np.array([3, np.nan, 5])), [slopes, slopes / 2, slopes])


def test_at_writes_a_copy():
    def build(x, y):
        return [x.at[1, ::2].set(y), x.at[[0, 0], [2, 2]].add(y), x.at[-1].get(), x]

    x, y = draw(2, (2, 3), 2)
    written, added = x.copy(), x.copy()
    written[1, ::2], added[0, 2] = y, x[0, 2] + y.sum()
    assert_same(run(build, x, y), [written, added, x[-1], x])
    check_gradient(build, x, y)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x: x.at[:2].set(x), se.ShapeError, r"at\[\].set cannot broadcast \(3,\) into a part"),
        (lambda x: x.at[3].add(1), se.ShapeError, "index 3 is out of range"),
        (lambda x: list(x.at), TypeError, "is for indexing"),
        (lambda x: T.vstack([x, x[1:]]), se.ShapeError, r"\(1, 3\) and \(1, 2\)"),
        (lambda x: T.hstack([]), ValueError, "hstack needs at least one"),
        (lambda x: T.linspace(0, 1, -1), se.ShapeError, "cannot be -1"),
        (lambda x: T.linspace(0, 1, 2.5), TypeError, "must be an integer"),
    ],
)
def test_misuse(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(T.tensor("x", shape=(3,)))
