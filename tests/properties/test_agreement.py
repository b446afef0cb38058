"""What the comparison with the oracle lets pass, and what it does not."""

import numpy as np
import pytest

from tests.properties.agreement import AMPLIFIED, CLOSE, PARTIAL, UNSTABLE, assert_agree
from tests.properties.plain_tensor import Taped
from tests.properties.tape import ARITHMETIC, Arithmetic, grad

NAN, INF = np.nan, np.inf


def verdict(found, expected, trial=None, **options):
    trials = [] if trial is None else [[np.float32(trial)]]
    [only] = assert_agree([np.float32(found)], [np.float32(expected)], trials, "float32", **options)
    return only


def test_nan_and_infinity_agree_with_themselves():
    assert verdict([NAN, INF, -INF, 1], [NAN, INF, -INF, 1.000001]) == CLOSE


@pytest.mark.parametrize(
    ("found", "expected"),
    [([NAN], [1]), ([1], [NAN]), ([INF], [-INF]), ([INF], [NAN]), ([INF, 1], [INF, 1.01]), ([1], [1, 1])],
)
def test_what_is_not_finite_hides_no_difference(found, expected):
    with pytest.raises(AssertionError, match="is off by"):
        verdict(found, expected, trial=expected)


def test_a_difference_is_allowed_only_as_far_as_other_roundings_move_the_oracle():
    assert verdict([1.001], [1], trial=[0.999]) == AMPLIFIED
    assert verdict([0], [1], trial=[0]) == UNSTABLE
    with pytest.raises(AssertionError, match="is off by"):
        verdict([1.01], [1], trial=[0.999])


def test_a_result_that_may_differ_in_nan_is_held_where_it_is_finite():
    assert verdict([NAN, 2], [0, 2], may_differ_in_nan=[0]) == PARTIAL
    with pytest.raises(AssertionError, match="is off by"):
        verdict([NAN, 3], [0, 2], may_differ_in_nan=[0])


@pytest.mark.parametrize(("dtype", "is_finite"), [("float32", False), ("float64", True)])
def test_the_oracle_notes_a_cotangent_that_is_too_large_for_its_variable(dtype, is_finite):
    x, token = Taped(np.ones((), dtype)), ARITHMETIC.set(arithmetic := Arithmetic())
    try:
        with np.errstate(over="ignore"):
            grad(x * 0 * 1e30 * 1e30, [x])
    finally:
        ARITHMETIC.reset(token)
    assert arithmetic.is_finite == is_finite


def test_integers_have_no_tolerance():
    with pytest.raises(AssertionError, match="is off by 1,"):
        assert_agree([np.int64([2**62])], [np.int64([2**62 + 1])], [], "float32")
