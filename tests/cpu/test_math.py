import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T

EXACT = {
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_our_transcendental_functions_are_within_four_ulp_everywhere(dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    any_bits = np.frombuffer(rng.bytes(400_000), dtype)
    overflow = np.log(limits.max)
    ordinary = [rng.normal(size=50_000) * scale for scale in (1e-3, 1, 10, overflow)]
    special = [0, np.inf, -np.inf, np.nan, -1, limits.max, limits.smallest_subnormal, overflow * 0.99999]
    data = np.concatenate([any_bits, *(np.array(each, dtype) for each in (*ordinary, special))])
    x = T.vector("x", dtype)
    results = se.function([x], [getattr(T, name)(x) for name in EXACT])(data)
    for (name, exact), got in zip(EXACT.items(), results, strict=True):
        with np.errstate(all="ignore"):
            wanted = exact(data.astype(np.longdouble)).astype(dtype)
        least = limits.tiny if name == "sigmoid" else limits.smallest_subnormal
        np.testing.assert_allclose(got, wanted, rtol=4 * limits.eps, atol=2 * least, err_msg=name)


def power(bases, exponents, dtype):
    """The compiled vector form, and what longer floats give."""
    bases, exponents = (np.array(each, dtype).ravel() for each in np.broadcast_arrays(bases, exponents))
    x, y = (T.tensor(shape=("N",), dtype=dtype) for _ in "xy")
    with np.errstate(all="ignore"):
        wanted = np.power(bases.astype(np.longdouble), exponents.astype(np.longdouble)).astype(dtype)
    return se.function([x, y], x**y)(bases, exponents), wanted


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_power_is_within_one_ulp_everywhere(dtype):
    rng, count = np.random.default_rng(0), 50_000
    any_bits = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    near_one = 1 + rng.normal(size=count) * 10 ** rng.uniform(-6, -1, count)
    for bases in (abs(any_bits), rng.uniform(0.5, 2, count), near_one):
        with np.errstate(all="ignore"):  # the results reach from underflow to overflow
            exponents = rng.uniform(-1.2, 1.05, count) * np.log(np.finfo(dtype).max) / np.log(bases)
            found, wanted = power(bases, exponents, dtype)
        np.testing.assert_array_max_ulp(found[~np.isnan(wanted)], wanted[~np.isnan(wanted)], 1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_power_that_a_float_can_hold_is_exact(dtype):
    limits = np.finfo(dtype)
    most = 2 ** (limits.nmant + 1)
    cases = [(x, y, x**y) for x in range(-2000, 2000) for y in range(54) if abs(x) ** y <= most]
    cases += [(x**root, y / root, x**y) for x, y, _ in cases for root in (2, 4) if x > 0 and x**root <= most]
    cases += [(2, y, 2.0**y) for y in range(limits.minexp - limits.nmant, limits.maxexp)]
    cases += [(0.375, y, 3**y / 8**y) for y in range(15)]
    bases, exponents, wanted = np.array(cases, dtype).T
    np.testing.assert_array_equal(power(bases, exponents, dtype)[0], wanted)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_power_has_the_zeros_infinities_and_nans_of_c(dtype):
    limits = np.finfo(dtype)
    odd = 2.0 ** (limits.nmant + 1) - 1
    sizes = [0, limits.smallest_subnormal, 0.25, 0.5, 1 - limits.epsneg, 1, 1 + limits.eps, 2, 3, odd, 1e30]
    special = np.outer([1, -1], [*sizes, limits.max, np.inf, np.nan]).reshape(-1, 1)
    found, wanted = power(special, special.T, dtype)
    np.testing.assert_allclose(found, wanted, rtol=limits.eps)
    np.testing.assert_array_equal(*(np.signbit(each[~np.isnan(wanted)]) for each in (found, wanted)))


def test_float16_converts_and_rounds_exactly_as_numpy_does():
    every_half = np.arange(2**16, dtype="uint16").view("float16")
    finite = np.sort(every_half[np.isfinite(every_half)]).astype("float32")
    ties = finite[:-1] + np.diff(finite) / 2
    singles = np.concatenate(
        [ties, np.nextafter(ties, 9), np.float32([65519, 65520, 1e30, np.inf, np.nan, 1e-9])]
    )
    half, single = T.vector(dtype="float16"), T.vector(dtype="float32")
    f = se.function([half, single], [half.astype("float32"), single.astype("float16").astype("float32")])
    widened, rounded = f(every_half, singles)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(widened, every_half.astype("float32"))
        np.testing.assert_array_equal(rounded, singles.astype("float16").astype("float32"))
        np.testing.assert_array_equal(
            single.astype("float16").eval({single: singles}), singles.astype("float16")
        )


@pytest.mark.parametrize("threads", [1, 3])
def test_long_reductions_keep_their_digits_and_their_nans(threads):
    x = T.matrix("x")
    with se.config.change(threads=threads):
        f = se.function([x], [x.sum(), x.sum(0), x.max(), x.min(1), (x > 0).all()])
    data = np.full((1_000_003, 3), 0.1, "float32")
    total, columns, largest, _, is_positive = f(data)
    np.testing.assert_allclose([total / 3, *columns], 100_000.3, rtol=2e-6)
    assert (largest, is_positive) == (data[0, 0], True)
    data[777_777, 1] = np.nan
    _, _, largest, smallest, is_positive = f(data)
    assert np.isnan(largest) and not is_positive
    assert np.flatnonzero(np.isnan(smallest)).tolist() == [777_777]
