"""Each distribution against SciPy's, with a fixed seed."""

import itertools

import numpy as np
import pytest
from scipy import stats

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_close, check_gradient, draw, run
from tests.sampling.test_stream import N, assert_frequencies

CONTINUOUS = [
    ("exponential", (3.0,), stats.expon(scale=3)),
    *(("gamma", (a, 2.0), stats.gamma(a, scale=2)) for a in (0.02, 0.7, 1, 4.5, 1e12)),
    *(("beta", each, stats.beta(*each)) for each in [(0.05, 0.5), (1, 1), (30, 2.5)]),
    *(("standard_t", (df,), stats.t(df)) for df in (0.4, 3, 1e9, np.inf)),
]


@pytest.mark.parametrize(("name", "parameters", "exact"), CONTINUOUS, ids=[str(x[:2]) for x in CONTINUOUS])
def test_a_continuous_distribution_fits(name, parameters, exact):
    x = getattr(se.RandomStream(1), name)(*parameters, size=N, dtype="float64").eval()
    assert stats.kstest(x, exact.cdf).pvalue > 1e-3


@pytest.mark.parametrize("mean", [0, 0.3, 9.9, 10, 77.7, 1e15])
def test_poisson(mean):
    x = se.RandomStream(2).poisson(mean, N).eval()
    exact = stats.poisson(mean) if mean < 1e9 else stats.norm(mean, mean**0.5)
    edges = np.unique(exact.ppf(np.linspace(0, 1, 200)[1:-1]))
    counts = np.bincount(np.searchsorted(edges, x), minlength=len(edges) + 1)
    assert x.dtype == "int64"
    assert_frequencies(counts, np.diff([0, *exact.cdf(edges), 1]))


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(-3, 3, "int64"), (-128, 128, "int8"), (0, 2, "bool"), (-(2**63), 2**62, "int64"), (0, 2**64, "uint64")],
)
def test_integers_are_uniform_over_any_range(low, high, dtype):
    x = se.RandomStream(3).integers(low, high, N, dtype).eval()
    offsets, cells = x.astype(object) - low, min(high - low, 256)
    assert x.dtype == dtype
    for digits in (offsets * cells // (high - low), offsets % cells):
        assert_frequencies(np.bincount(digits.astype(int), minlength=cells), np.full(cells, 1 / cells))


def test_the_ends_of_integers_may_be_symbolic_arrays():
    stream = se.RandomStream(4)
    below, to = run(
        lambda low, high: [
            stream.integers(high, size=(500, 2)),
            stream.integers(low, high, (500, 2), endpoint=True),
        ],
        np.int8(-2),
        np.uint8([1, 3]),
    )
    assert [below.min(0).tolist(), below.max(0).tolist()] == [[0, 0], [0, 2]]
    assert [to.min(0).tolist(), to.max(0).tolist()] == [[-2, -2], [1, 3]]


@pytest.mark.parametrize("p", [None, [0, 1, 0, 3, 4, 0]])
def test_choice_with_replacement(p):
    x = se.RandomStream(5).choice(6, N, p=p).eval()
    assert_frequencies(np.bincount(x, minlength=6), np.divide(p or [1] * 6, sum(p or [1] * 6)))


@pytest.mark.parametrize("p", [None, [0.1, 0, 0.3, 0.6]])
def test_choice_without_replacement_draws_one_after_another(p):
    stream, shares = se.RandomStream(6), p or [0.25] * 4
    pairs = se.vmap(lambda: stream.choice(4, 2, replace=False, p=p), axis_size=N)().eval()
    exact = [(i != j) * shares[i] * shares[j] / (1 - shares[i]) for i, j in np.ndindex(4, 4)]
    assert_frequencies(np.bincount(pairs @ [4, 1], minlength=16), exact)


def test_every_permutation_is_as_likely():
    stream = se.RandomStream(7)
    orders = se.vmap(lambda: stream.permutation(4), axis_size=N)().eval()
    counts = [(orders == each).all(1).sum() for each in itertools.permutations(range(4))]
    assert sum(counts) == N
    assert_frequencies(counts, np.full(24, 1 / 24))


def test_choice_and_permutation_take_whole_slices_along_an_axis():
    stream, x = se.RandomStream(8), np.arange(24.0).reshape(2, 4, 3)
    one, some, shuffled = run(
        lambda x: [stream.choice(x), stream.choice(x, (5, 6), axis=1), stream.permutation(x, -1)], x
    )
    np.testing.assert_array_equal(one, x[int(one[0, 0]) // 12])
    np.testing.assert_array_equal(some, x[:, some[0, ..., 0].astype(int) // 3])
    np.testing.assert_array_equal(shuffled, x[..., shuffled[0, 0].astype(int)])


def test_multivariate_normal():
    mean, cov = np.array([1.0, -2, 0]), np.array([[2, 0.9, -0.3], [0.9, 1, 0], [-0.3, 0, 0.5]])
    x = se.RandomStream(9).multivariate_normal(mean, cov, N).eval()
    white = np.linalg.solve(np.linalg.cholesky(cov), (x - mean).T)
    assert stats.kstest(white.ravel(), "norm").pvalue > 1e-3
    assert stats.kstest((white**2).sum(0), stats.chi2(3).cdf).pvalue > 1e-3
    assert_close([np.cov(x.T)], [cov], 0.03)


def test_a_covariance_may_be_singular_and_have_batch_axes():
    covs = np.array([[[1.0, 3], [3, 9]], [[0, 0], [0, 4]]])
    x = run(lambda cov: se.RandomStream(10).multivariate_normal([5, 15], cov, (N, 2)), covs)
    assert_close([3 * x[:, 0, 0], x[:, 1, 0]], [x[:, 0, 1], np.full(N, 5)])
    assert_close([x.std(0)], [[[1, 3], [0, 2]]], 0.02)


def new_kinds(stream, scale):
    floats = [stream.exponential(scale), stream.gamma(0.6, scale), stream.beta(2, 3, 4), stream.standard_t(4)]
    vectors = [stream.multivariate_normal(scale, T.diag(scale)), stream.permutation(scale)]
    counts = [stream.poisson(scale * 20), stream.integers(9, size=4), stream.choice(scale, 2, p=scale)]
    return [*floats, *vectors, *counts]


def test_every_device_draws_alike_in_a_step_and_afresh_at_each(compiled_device):
    def drawn(device):
        stream, scales = se.RandomStream(11), np.full((2, 3), [0.2, 1.0, 3.0])
        return se.jit(lambda x: se.map(lambda row: new_kinds(stream, row), x)[0], device=device)(scales)

    got = drawn(compiled_device)
    assert_close(got, drawn("reference"), 1e-6)
    assert all((first != second).all() for first, second in got[:5])


def test_gradients_reach_scales_means_covariances_and_chosen_elements():
    stream = se.RandomStream(12)
    check_gradient(lambda x: new_kinds(stream, x + 2)[:6], *draw(0, 3))


@pytest.mark.parametrize(
    "sample", [lambda s, x: s.gamma(x), lambda s, x: s.beta(1, x), lambda s, x: s.standard_t(x)]
)
def test_a_derivative_by_a_shape_parameter_is_refused(sample):
    stream, x = se.RandomStream(0), T.scalar("x")
    for differentiate in (se.grad, lambda y, x: se.pushforward(y, x, x)):
        with pytest.raises(ValueError, match="cannot be differentiated by"):
            differentiate(x * sample(stream, 2 * x), x)
    se.grad(x * sample(stream, se.disconnected_grad(x)), x)


def test_a_symbolic_parameter_that_no_distribution_has_gives_nan():
    stream = se.RandomStream(0)

    def build(x):
        return [
            stream.gamma(x),
            stream.beta(x, 1),
            stream.standard_t(x),
            stream.multivariate_normal(x, T.diag(x)),
        ]

    assert np.isnan(run(build, np.array([-1, np.nan]))).all()
    assert run(stream.gamma, np.array([0, np.inf])).tolist() == [0, np.inf]


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda s, n: s.gamma(-1), ValueError, "shape must lie in"),
        (lambda s, n: s.beta(0, 1), ValueError, "a must be positive"),
        (lambda s, n: s.poisson(-n), se.ShapeError, "lam is negative"),
        (lambda s, n: s.integers(3, 3), ValueError, "no integer from 3 below 3"),
        (lambda s, n: s.integers(n, 3), se.ShapeError, "the range is empty"),
        (lambda s, n: s.integers(300, dtype="uint8"), ValueError, "do not fit uint8"),
        (lambda s, n: s.integers(-n, 1, dtype="uint8"), se.ShapeError, "does not fit uint8"),
        (lambda s, n: s.integers(2.5), TypeError, "high must be integers"),
        (lambda s, n: s.integers(2, dtype="float32"), TypeError, "gives integers"),
        (lambda s, n: s.choice(n, 4, replace=False), se.ShapeError, "cannot take 4 of 3 elements"),
        (lambda s, n: s.choice(T.ones(n - 3)), se.ShapeError, r"cannot take 1 of the elements along axis 0"),
        (lambda s, n: s.choice(n, p=[0.5, 0.5]), se.ShapeError, "the p of choice"),
        (lambda s, n: s.choice(n, 2, False, [1, 0, 0]), se.ShapeError, "fewer positive entries"),
        (lambda s, n: s.choice(n, p=T.zeros(n)), se.ShapeError, "the sum of p is 0"),
        (lambda s, n: s.permutation(2.5), TypeError, "must be an integer"),
        (lambda s, n: s.multivariate_normal([0, 0], T.eye(n)), se.ShapeError, "in multivariate_normal"),
        (lambda s, n: s.multivariate_normal([0], [[-1]], None, "raise"), ValueError, "semidefinite"),
    ],
)
def test_misuse(misuse, error, words):
    with pytest.raises(error, match=words):
        run(lambda n: misuse(se.RandomStream(0), n), np.int64(3))
