"""Powers and gradients of products, at the ends of the range of floats."""

from fractions import Fraction
from math import prod

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import scanengine as se
import scanengine.tensor as T

SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 4, -4, 0.25]


def test_power_of_minus_a_half_at_negative_zero(device):
    x = T.dvector("x")
    assert se.function([x], x**-0.5)(np.float64([-0.0]))[0] == np.inf  # C's pow, and NumPy


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_powers_of_special_values_are_numpys_signs_too(dtype, device):
    x, exponents = T.vector("x", dtype), [1, 2, 3, 4, 0.5, -0.5, -1, 0, -2]
    f = se.function([x], T.stack([x**exponent for exponent in exponents]))
    for a in (np.array(SPECIAL, dtype), np.array([-np.inf], dtype), np.array([-0.0], dtype)):
        with np.errstate(all="ignore"):
            got, want = f(a), np.stack([a**exponent for exponent in exponents])
        assert_array_equal(got, want)
        assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def slopes_of_product(dtype="float64"):
    x = T.vector("x", dtype)
    return se.function([x], se.grad(x.prod(), x))


def test_gradient_of_a_product_that_underflows(device):
    got = slopes_of_product()([1e-200, 1e-150, 0.5])
    assert_allclose(got[:2], [1e-150 * 0.5, 1e-200 * 0.5])


def exact_slopes(factors):
    whole, largest = prod(map(Fraction, factors)), Fraction(np.finfo("float64").max)
    slopes = (whole / Fraction(each) for each in factors)
    return [float(x) if abs(x) < largest else np.inf if x > 0 else -np.inf for x in slopes]


def test_gradient_of_a_product_is_right_wherever_it_is_in_range(device):
    f = slopes_of_product()
    for factors in (
        [1e200, -1e150, 0.5],
        [1e300, 1e300, -1e-300, 1e-300, 3],
        [1.7e308, 3e-308, 7],
        [1e-300] * 9,
        [1.375, 1.375, 1.375, 0.384765625] * 700,  # whose mantissas alone overflow
    ):
        assert_allclose(f(factors), exact_slopes(factors), rtol=1e-10)
    assert_array_equal(f([2, 3, -5, 7]), [-105, -70, 42, -30])
    assert_allclose(slopes_of_product("float32")([1e-30, 1e-20, 4]), [4e-20, 4e-30, 0], rtol=1e-6)


def test_gradient_of_a_product_with_zeros_infinities_and_nan(device):
    x = T.dmatrix("x")
    rows = np.float64([[a, b, -3] for a in SPECIAL for b in SPECIAL])
    with np.errstate(all="ignore"):
        want = np.stack([np.delete(rows, at, 1).prod(1) for at in range(3)], 1)
    f = se.function([x], se.grad(x.prod(1).sum(), x))
    assert_array_equal(f(rows), want)
    assert_array_equal(f([[0, 1e300, 1e300, 1e300]]), [[np.inf, 0, 0, 0]])


def test_hessian_of_a_product_with_zeros(device):
    x = T.dvector("x")
    f = se.function([x], se.hessian(x.prod(), x))
    for a in ([2, 3, 5, 7], [0, 3, -5, 7], [0, 3, 0, 7], [0, 0, 0, 7]):
        want = [[0 if i == j else np.delete(a, [i, j]).prod() for i in range(4)] for j in range(4)]
        assert_allclose(f(a), want, atol=1e-12)
