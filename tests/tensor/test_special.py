import numpy as np
import pytest
from scipy import special

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_same, check_gradient, run

RNG = np.random.default_rng(0)
SIZES = np.concatenate(
    [10 ** RNG.uniform(-300, 300, 60), 10 ** RNG.uniform(-9, 9, 100), RNG.uniform(0, 40, 200)]
)
EDGES = np.array([0, 0.5, 1, 2, 8, 25, 1 + 1e-12, 2 - 1e-6, np.inf, np.nan])
POSITIVE = np.concatenate([SIZES, EDGES])
REAL = np.concatenate([POSITIVE, -POSITIVE])
OFF_POLES = np.concatenate([POSITIVE, -RNG.uniform(0, 40, 200), [-1e-9, -0.5, -3 + 1e-5]])
FRACTIONS = np.concatenate([1 / (1 + POSITIVE), 0.5 + RNG.normal(size=9) * 1e-9, [1 - 2**-53, -0.1, 1.1]])

CASES = {
    "gammaln": (special.gammaln, np.concatenate([OFF_POLES, [-1, -7, -1e300]])),
    "digamma": (special.digamma, np.concatenate([OFF_POLES, [-1, -7, -np.inf, 1.4616321449]])),
    "erfinv": (special.erfinv, np.concatenate([FRACTIONS, -FRACTIONS])),
    "erfcx": (special.erfcx, REAL),
    "ndtr": (special.ndtr, REAL),
    "log_ndtr": (special.log_ndtr, REAL),
    "logit": (special.logit, FRACTIONS),
    "log1mexp": (lambda x: np.where(x < -1, np.log1p(-np.exp(x)), np.log(-np.expm1(x))), REAL),
    "log_sigmoid": (special.log_expit, REAL),
}
TOLERANCES = {"float64": 1e-9, "float32": 3 * 2.0**-23}


def assert_near(got, exact, *operands, name=""):
    dtype = operands[0].dtype
    with np.errstate(all="ignore"):
        want = exact(*(x.astype("float64") for x in operands)).astype(dtype)
    assert got.dtype == dtype
    np.testing.assert_allclose(got, want, TOLERANCES[dtype.name], np.finfo(dtype).tiny, err_msg=name)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_functions_of_one_operand_match_scipy_into_the_tails(device, dtype):
    arrays = [x.astype(dtype) for _, x in CASES.values()]
    results = run(lambda *xs: [getattr(T, name)(x) for name, x in zip(CASES, xs, strict=True)], *arrays)
    for (name, (exact, _)), x, got in zip(CASES.items(), arrays, results, strict=True):
        assert_near(got, exact, x, name=name)


@pytest.mark.slow
def test_polygamma_matches_scipy(device):
    x, orders = np.concatenate([OFF_POLES[OFF_POLES != -0.5], [-0.3]]), (0, 1, 2, 5, 40)
    for n, got in zip(orders, run(lambda x: [T.polygamma(each, x) for each in orders], x), strict=True):
        is_in_range = ~(x > 1e7) | (n < 40)  # beyond it a power is subnormal before it is scaled
        assert_near(got[is_in_range], lambda x, n=n: special.polygamma(n, x), x[is_in_range], name=str(n))


def test_functions_of_two_operands_match_scipy(device):
    numbers = np.array(
        [0, 1e-200, 1e-7, 0.3, 1.7, 7.9, 8.1, 123.4, 1e4, 1e12, 1e200, -0.4, -1, np.inf, np.nan]
    )
    x, y = (each.ravel() for each in np.meshgrid(numbers, numbers))
    log_beta, *products = run(lambda x, y: [T.betaln(x, y), T.xlogy(x, y), T.xlog1py(x, y)], x, y)
    assert_near(products[0], special.xlogy, x, y)
    assert_near(products[1], special.xlog1py, x, y)
    # SciPy's own terms cancel where both are large and unlike.
    is_sound = (np.minimum(x, y) != -1) & (np.minimum(x, y) < 1e4) & (x + y < np.inf)
    assert_near(log_beta[is_sound], special.betaln, x[is_sound], y[is_sound])


def test_betaln_keeps_its_digits_where_one_operand_is_large():
    a = 10.0 ** np.arange(1, 18)
    value, slope = run(lambda a: [T.betaln(a, 1), se.grad(T.betaln(1, a).sum(), a)], a)
    np.testing.assert_allclose([value, slope], [-np.log(a), -1 / a], rtol=1e-13)


@pytest.mark.parametrize("name", [*CASES, "silu", "gelu", "rsqrt"])
def test_derivatives_to_the_third_order(name):
    wide = [-27.3, -2.6, -0.4, 0.2, 1, 1.9, 8, 30]
    points = {"erfinv": [-0.995, 0, 0.3], "logit": [0.1, 0.5], "log1mexp": [-9, -0.2], "rsqrt": [0.5, 3]}
    x = np.array(points.get(name, wide[2:] if name == "erfcx" else wide), "float64")
    check_gradient(lambda x: T.tanh(getattr(T, name)(x) / 50), x, order=3, tol=1e-5)


def test_derivatives_of_two_operands():
    def build(a, b):
        return [T.betaln(a, b), T.xlogy(a - 2, b), T.xlog1py(a - 2, b), T.polygamma(2, a + b)]

    check_gradient(build, np.array([[0.7], [2], [9.5]]), np.array([0.7, 3, 9.5, 40]))


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_slopes_keep_their_digits_in_the_tails(dtype):
    x = np.array([1e5, 1e10], dtype)
    slopes = run(lambda x: [se.grad(y.sum(), x) for y in (T.erfcx(x), T.log_ndtr(-x), T.digamma(x))], x)
    exact = [lambda x: -(x**-2) / np.sqrt(np.pi), lambda x: -x - 1 / x, lambda x: special.polygamma(1, x)]
    for got, want in zip(slopes, exact, strict=True):
        assert_near(got, want, x)


def test_a_factor_of_zero_has_a_finite_gradient():
    slopes = run(lambda x, y: se.grad(T.xlogy(x, y).sum(), [x, y]), np.zeros(2), np.array([0, np.e]))
    assert_same(slopes, [np.array([0.0, 1.0]), np.zeros(2)])


def test_dtypes_follow_the_operands():
    x, small, large = (T.vector(dtype=each) for each in ("float16", "int8", "int64"))
    results = [T.gammaln(x), T.betaln(x, 2), x * T.gammaln(3), T.gammaln(small), T.silu(large), T.gelu(x)]
    assert [y.dtype for y in results] == ["float16"] * 3 + ["float32", "float64", "float16"]


def test_the_ufuncs_of_scipy_and_the_functions_of_numpy_linalg_take_variables():
    def build(x):
        named = [special.gammaln, special.digamma, special.expit, special.log_expit, np.linalg.inv]
        return [special.xlogy(2, x), *(function(x) for function in named)]

    x = np.array([[0.3, 2.5], [4.0, 0.9]])
    assert_same(run(build, x), build(x))


def test_activations():
    x = np.linspace(-40, 40, 33)
    soft = x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    got = run(lambda x: [T.silu(x), T.gelu(x), T.gelu(x, approximate="tanh"), T.rsqrt(x + 41)], x)
    assert_same(got, [x * special.expit(x), x * special.ndtr(x), soft, (x + 41) ** -0.5])


def test_one_hot_refuses_an_index_that_is_no_class():
    f = se.jit(T.one_hot)
    assert_same(f(np.array([[2], [0]]), 3), np.eye(3, dtype="float32")[[[2], [0]]])
    for index in (-1, 3):
        with pytest.raises(se.ShapeError, match=f"class {index} is out of range"):
            f(np.array([index]), 3)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x: T.polygamma(x, 1), TypeError, "order of polygamma comes first"),
        (lambda x: T.polygamma(-1, x), ValueError, "from 0 to 100"),
        (lambda x: T.gelu(x, True), ValueError, "'none' or 'tanh'"),
        (lambda x: T.one_hot(x, 3), TypeError, "one_hot needs integer"),
        (lambda x: T.betaln(T.ones(2), T.ones(3)), se.ShapeError, "broadcast in betaln"),
    ],
)
def test_misuse(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(T.vector("x"))
