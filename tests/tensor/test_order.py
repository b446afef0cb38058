import pickle

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_like_numpy, assert_same, check_gradient, draw, run

LENGTHS = [0, 1, 7, 129, 160, 257]
"""On both sides of where a line counts as short, and with and without a ragged last chunk."""


def awkward(dtype, *shape):
    """Full of ties, and of the dtype's extremes."""
    if np.dtype(dtype).kind == "f":
        pool = np.array([np.nan, np.inf, -np.inf, 0, -0.0, *range(-9, 9)], dtype)
    elif dtype == "bool":
        pool = np.array([False, True])
    else:
        pool = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, *range(9)], dtype)
    return np.random.default_rng(shape).choice(pool, shape)


def greatest_first(x):
    def ranking(line):
        return sorted(
            range(len(line)), key=lambda at: (line[at] == line[at], -line[at] if line[at] == line[at] else 0)
        )

    return np.array([ranking(line) for line in x.astype(object)], "int64").reshape(x.shape)


def everything(x, wanted):
    line, n = T.sort(x[0]), x.shape[1]
    searches = [T.searchsorted(line, wanted, side) for side in ("left", "right")]
    return [T.argsort(x), T.sort(x.T, 0), *T.top_k(x, n), T.top_k(x, T.minimum(n, 5))[1], *searches]


def expected(x, wanted):
    best = greatest_first(x)
    searches = [np.searchsorted(np.sort(x[0]), wanted, side) for side in ("left", "right")]
    ordered = [np.argsort(x, kind="stable"), np.sort(x.T, 0), np.take_along_axis(x, best, 1)]
    return [*ordered, best, best[:, :5], *searches]


def test_any_length_with_ties_infinities_and_nans(device):
    f = se.jit(everything)
    for n in [7, 160, *LENGTHS]:  # the first two are compiled for their sizes, and then any size is
        arrays = awkward("float32", 2, n), awkward("float32", 3, 5)
        assert_same(list(f(*arrays)), expected(*arrays))


@pytest.mark.parametrize(("dtype", "n"), [("bool", 130), ("int64", 144), ("uint8", 9), ("float16", 130)])
def test_other_dtypes(dtype, n):
    arrays = awkward(dtype, 2, n), awkward(dtype, 9)
    with se.config.change(device="cpu"):
        assert_same(run(everything, *arrays), expected(*arrays))


def test_many_of_the_greatest_come_from_a_sort():
    x = awkward("float64", 1, 700)
    assert_same(se.jit(lambda x: T.top_k(x, 600).indices, device="cpu")(x), greatest_first(x)[:, :600])


def test_axes_and_numpy_spellings():
    def expression(m, x):
        sorts = [np.sort(x, axis) for axis in (None, 0, -2)]
        return [*sorts, x.argsort(1), m.argsort(x, None, kind="stable"), np.searchsorted(sorts[0], 0.2)]

    assert_like_numpy(expression, *draw(0, (3, 4, 2)))
    [x] = draw(1, (5, 3))
    assert_same(run(lambda x: T.top_k(x, 2, axis=0).values, x), np.sort(x, 0)[:-3:-1])


def test_integers_are_searched_exactly():
    assert_like_numpy(lambda m, x: [m.searchsorted(x, v) for v in (-1, 300, 2.5)], np.uint8([1, 2, 3]))


def test_in_a_step_under_vmap_and_in_a_pickle(device):
    def member(x):
        def step(h, row):
            h = T.sort(h + row)
            return h + T.searchsorted(h, row), T.top_k(h, 2).indices

        return se.recur(step, x[0], x)

    def plain(x):
        h, best = x[0], []
        for row in x:
            h = np.sort(h + row)
            best.append(greatest_first(h[None])[0, :2])
            h = h + np.searchsorted(h, row)
        return h, best

    x, [data] = T.tensor3("x", "float64"), draw(2, (2, 3, 130))
    f = pickle.loads(pickle.dumps(se.function([x], list(se.vmap(member)(x)))))
    assert_same(f(data), [np.array(each) for each in zip(*map(plain, data), strict=True)])


def test_gradients_follow_the_elements():
    check_gradient(lambda x: [T.sort(x, 0), T.top_k(x, 2).values], *draw(3, (3, 4)))


@pytest.mark.parametrize("knots", [[0.0], [-1.0, 0, 0, 2, 5], [0.0, 0, 1, 1]])
def test_interp(knots):
    x = np.array([[-np.inf, -3, -1, -0.5, 0], [0.25, 1, 5, 6, np.inf]])
    heights = np.cos(np.arange(len(knots)))
    assert_like_numpy(lambda m, *xs: [m.interp(*xs), m.interp(*xs, -7, 7)], x, np.array(knots), heights)


def test_interp_passes_on_nan_and_meets_infinite_heights_exactly():
    arrays = np.array([np.nan, 0, 0.5, 1, 1.5, 2]), np.arange(3.0), np.array([-np.inf, 1, np.inf])
    assert_like_numpy(lambda m, *xs: m.interp(*xs), *arrays)


def test_interp_has_a_gradient_in_all_three():
    check_gradient(T.interp, np.array([-2, 0.3, 1.4, 9]), np.array([0.0, 1, 2]), np.array([1.0, 3, -2]))
    slopes = run(lambda x: se.grad(T.interp(x, [0, 1, 2], [0.1, 0.7, 0.3]).sum(), x), np.arange(3.0))
    assert_same(slopes, np.array([0.6, -0.4, -0.4]))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float64"])
def test_running_combinations(dtype):
    def expression(m, x):
        if m is np:
            return [y for axis in (0, -1) for y in (x.cumprod(axis), np.maximum.accumulate(x, axis))]
        return [y for axis in (0, -1) for y in (x.cumprod(axis), T.cummax(x, axis))]

    for shape in [(4, 3), (0, 3)]:
        assert_like_numpy(expression, awkward(dtype, *shape))


def test_logcumsumexp_does_not_overflow(device):
    x = np.array([[-np.inf, -np.inf, -1e4, 3, 3], [1e4, 2, 1e4, np.inf, np.inf]], "float32")
    got = run(lambda x: [T.logcumsumexp(x, 1), T.logcumsumexp(x), se.grad(T.logcumsumexp(x[0])[-1], x)], x)
    slopes = np.float32([[0, 0, 0, 0.5, 0.5], [0] * 5])
    assert_same(got, [np.logaddexp.accumulate(x, 1), np.logaddexp.accumulate(x.ravel()), slopes])


def test_gradients_of_running_combinations_even_at_zeros():
    x = np.array([[0.5, 0, 2, -1], [0.2, 0.9, -0.3, 0]])
    check_gradient(lambda x: [T.cumprod(x, 1), T.cumprod(x), T.cummax(x, 0), T.logcumsumexp(x, -1)], x)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x: T.top_k(x, 4), se.ShapeError, r"cannot take 4 of the elements along axis 0 of \(3,\)"),
        (lambda x: T.top_k(x, -1), se.ShapeError, "cannot take -1"),
        (lambda x: T.top_k(x, 1.5), TypeError, "k must be an integer"),
        (lambda x: T.top_k(x, 1, dim=0), TypeError, "axis="),
        (lambda x: T.sort(x[0]), se.ShapeError, "wrong number of axes"),
        (lambda x: T.sort(x, 0, True), ValueError, "kind must be"),
        (lambda x: T.searchsorted(x[None], 1), se.ShapeError, "should have 1"),
        (lambda x: T.searchsorted(x, 1, "middle"), ValueError, "'left' or 'right'"),
        (lambda x: T.interp(0, x, x[1:]), se.ShapeError, "in interp"),
        (lambda x: T.interp(0, x[:0], x[:0]), se.ShapeError, "interp of no elements"),
    ],
)
def test_misuse(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(T.tensor("x", shape=(3,)))
