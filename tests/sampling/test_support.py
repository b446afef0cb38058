"""A draw is a value that its distribution can give, or an error."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import scanengine as se
import scanengine.tensor as T

INF, NAN = np.inf, np.nan


def test_uniform_stays_below_its_upper_end(device):
    drawn = se.function([], se.RandomStream(1).uniform(1000.0, 1001.0, size=1_000_000, dtype="float32"))()
    assert drawn.max() < 1001


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_uniform_gives_exactly_the_floats_of_a_narrow_interval(device, dtype):
    limits, (low, high) = np.finfo(dtype), map(T.dvector, ["low", "high"])
    ends = np.array([1, -1, 0.7, -1000, 1024, 0, limits.tiny, limits.max], dtype)
    floats = [ends]
    for _ in range(3):
        floats.insert(0, np.nextafter(floats[0], np.array(-INF, dtype)))
    f = se.function([low, high], se.RandomStream(0).uniform(low, high, (200, len(ends)), dtype))
    for column, inside in zip(f(floats[0], ends).T, np.transpose(floats[:-1]), strict=True):
        assert set(column) <= set(inside)
        assert set(column) == set(inside) or (dtype == "float64" and abs(inside[0]) <= limits.tiny)


def test_uniform_stays_above_a_lower_end_that_its_dtype_lacks(device):
    drawn = se.RandomStream(0).uniform(1000.1, 1001.4, size=200, dtype="float16").eval()
    assert set(drawn.tolist()) == {1000.5, 1001}


def test_uniform_over_a_span_that_overflows(device):
    drawn = se.RandomStream(0).uniform(-1.5e308, 1.5e308, size=2000, dtype="float64").eval() / 1.5e308
    assert_allclose(np.quantile(drawn, [0, 0.25, 0.5, 1]), [-1, -0.5, 0, 1], atol=0.1)


def test_uniform_with_ends_that_are_equal_or_reversed():
    equal, reversed_ = se.RandomStream(0).uniform([2.0, 3.0], [2.0, 1.0], size=(100, 2)).eval().T
    assert (equal == 2).all() and 1 <= reversed_.min() < 1.2 and 2.8 < reversed_.max() <= 3


def test_a_uniform_draw_that_was_moved_inside_keeps_its_gradient():
    low = T.fscalar("low")
    drawn = se.RandomStream(0).uniform(low, low + 1, size=100, dtype="float16")
    assert se.grad(drawn.sum(dtype="float32"), low).eval({low: 1000}) == pytest.approx(100)


def test_categorical_never_draws_a_class_of_no_probability(device):
    logits = T.fvector("logits")
    drawn = se.function([logits], se.RandomStream(0).categorical(logits, size=20))
    assert (drawn(np.float32([-INF, INF, 0])) == 1).all()
    assert set(drawn(np.float32([0, INF, -INF, INF]))) == {1, 3}
    assert set(drawn(np.float32([-INF, -3e38, -INF]))) == {1}


@pytest.mark.parametrize("n", [1, 100])
def test_multinomial_never_counts_a_class_of_no_probability(n):
    pvals = T.dvector("pvals")
    f = se.function([pvals], se.RandomStream(0).multinomial(n, pvals, size=20))
    for given in ([0, 5e-324, 0], [-1e-3, 1, -1e-3]):
        assert_array_equal(f(given), [[0, n, 0]] * 20)


@pytest.mark.parametrize(
    ("make", "rows", "reason"),
    [
        (lambda s, x: s.categorical(x), [[-INF, -INF], [0, NAN], [NAN, INF]], "only -inf"),
        (lambda s, x: s.multinomial(1, x), [[0, 0], [1, NAN], [INF, 1], [1e308, 1e308]], "whose sum"),
        (lambda s, x: s.multinomial(50, x), [[0, 0], [NAN, 1]], "whose sum"),
        (lambda s, x: s.binomial(1, x), [[0.5, NAN]], "p is NaN"),
        (lambda s, x: s.binomial(x.astype("int64"), 0.5), [[3, -1]], "n is negative"),
        (lambda s, x: s.binomial(300, x, dtype="uint8"), [[0.1, 1]], "does not fit uint8"),
        (
            lambda s, x: s.categorical((x[:, :1] - 1) * T.arange(200), dtype="int8"),
            [[9, 9]],
            "does not fit int8",
        ),
    ],
)
def test_a_draw_that_has_no_right_answer_is_an_error(device, make, rows, reason):
    x = T.dmatrix("x")
    f, good = se.function([x], make(se.RandomStream(0), x)), [0.1, 0.2]
    for row in rows:
        with pytest.raises(se.ShapeError, match=reason):
            f([good, row])
    f([good, good])


def test_a_bad_draw_names_its_step_and_is_no_fault_where_it_is_not_reached(device):
    stream, x, n = se.RandomStream(0), T.dmatrix("x"), T.lscalar("n")
    tokens, _ = se.scan(lambda row: se.ifelse(row[0] == 7, 0, stream.categorical(row)), [x[:n]])
    f, rows = se.function([x, n], tokens), [[-INF, 0], [7, NAN], [0, NAN]]
    assert f(rows, 2).tolist() == [1, 0]
    with pytest.raises(se.ShapeError) as caught:
        f(rows, 3)
    assert (caught.value.code, caught.value.step) == ("S021", 2)
