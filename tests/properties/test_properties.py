"""Claims about generated recurrences.

By default each test takes a few programs, and always the same ones. For thousands of new ones::

    tools/with-cudasim pytest tests/properties/test_properties.py --hypothesis-profile=long

`tools/fuzz` compares new programs with NumPy too, in several processes, and counts what they cover.
"""

from functools import partial

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.properties import claims
from tests.properties.features import GOALS
from tests.properties.fuzz import case_of
from tests.properties.shrinking import verify
from tests.properties.strategies import programs

IS_LONG = settings.get_current_profile_name() == "long"
EFFORT = 36 if IS_LONG else 28
"""For programs that a C or CUDA compiler must get through."""
_WITH_NO_SLOPE = ["truncated gradient", "NaN or infinity"]


def examples(*, quick, long):
    return settings(
        max_examples=long if IS_LONG else quick,
        derandomize=not IS_LONG,
        deadline=None,
        phases=[Phase.reuse, Phase.generate],
        suppress_health_check=[HealthCheck.too_slow],
    )


@examples(quick=80, long=3000)
@given(programs())
def test_the_reference_equals_numpy(program):
    verify(partial(claims.equals_numpy, device="reference"), program)


@examples(quick=25, long=1500)
@given(programs(floats=[["float64"]], orders=[1, 2], work=5_000, without=_WITH_NO_SLOPE))
def test_the_oracles_gradients_equal_finite_differences_to_second_order(program):
    verify(claims.numpy_gradients_equal_finite_differences, program)


@examples(quick=20, long=1500)
@given(
    programs(work=200_000 if IS_LONG else 10_000, effort=3 * EFFORT), st.sampled_from([8, 1 << 62, None, 1])
)
def test_each_pass_keeps_values(program, product_rows):
    verify(partial(claims.each_pass_keeps_values, product_rows=product_rows), program)


@pytest.mark.slow
@pytest.mark.parametrize("feature", GOALS)
def test_a_program_with_each_feature_equals_numpy(feature, device):
    case = case_of(GOALS.index(feature), device, having=[feature])
    verify(partial(claims.equals_numpy, device=case.device, **case.settings), case.program)


@pytest.mark.parametrize("threads", [1, 2])
@examples(quick=5, long=900)
@given(programs(effort=EFFORT))
def test_the_cpu_equals_numpy(threads, program):
    verify(partial(claims.equals_numpy, device="cpu", threads=threads), program)


@pytest.mark.parametrize("optimizer", ["fast_compile", "None"])
@examples(quick=2, long=200)
@given(programs(effort=EFFORT), st.sampled_from([2, 1]))
def test_the_cpu_equals_numpy_with_fewer_passes(optimizer, program, threads):
    verify(partial(claims.equals_numpy, device="cpu", optimizer=optimizer, threads=threads), program)


@pytest.mark.cuda
@examples(quick=4, long=200)
@given(programs(work=30_000, effort=EFFORT))
def test_cuda_equals_numpy(program):
    verify(partial(claims.equals_numpy, device="cuda"), program)


@pytest.mark.cuda
@pytest.mark.parametrize("optimizer", ["fast_compile", "None"])
@examples(quick=1, long=40)
@given(programs(work=30_000, effort=EFFORT))
def test_cuda_equals_numpy_with_fewer_passes(optimizer, program):
    verify(partial(claims.equals_numpy, device="cuda", optimizer=optimizer), program)
