"""Claims about `vmap`, forward mode and `associative_scan`, on generated programs."""

import random
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_close, run
from tests.properties import transformed
from tests.properties.shrinking import verify
from tests.properties.strategies import programs, write_program
from tests.properties.test_properties import EFFORT, examples

LIMITS = {"floats": [["float64"]], "orders": [0, 0, 1], "work": 1500, "without": transformed.WITHOUT}


@examples(quick=20, long=1500)
@given(programs(effort=2 * EFFORT, **LIMITS))
def test_vmap_equals_a_loop_over_the_members(program):
    verify(partial(transformed.vmap_equals_a_loop_over_members, device="reference"), program)


@pytest.mark.parametrize("feature", ["until", "branch in a step", "grad in a step", "write in a step"])
def test_vmap_of_a_program_with_each_feature(feature, device):
    program = write_program(random.Random(feature), having=[feature], effort=EFFORT, **LIMITS)
    verify(partial(transformed.vmap_equals_a_loop_over_members, device=device), program)


@examples(quick=25, long=1500)
@given(programs(effort=2 * EFFORT, **LIMITS))
def test_jvp_agrees_with_vjp(program):
    verify(partial(transformed.jvp_is_the_transpose_of_vjp, device="reference"), program)


COMBINERS = {
    "sum": ([()], lambda a, b: [a[0] + b[0]]),
    "largest": ([(2,)], lambda a, b: [T.maximum(a[0], b[0])]),
    "affine": ([(), ()], lambda a, b: [a[0] * b[0], b[0] * a[1] + b[1]]),
    "matrices": ([(2, 2)], lambda a, b: [b[0] @ a[0]]),
}


def both_ways(name, reverse, *xs):
    combine = COMBINERS[name][1]

    def step(state, x):
        return (combined := combine(state, x)), combined

    ordered = [x[::-1] if reverse else x for x in xs]
    _, rest = se.recur(step, [x[0] for x in ordered], [x[1:] for x in ordered])
    looped = [T.concatenate([x[:1], y])[:: -1 if reverse else 1] for x, y in zip(ordered, rest, strict=True)]
    found = [se.associative_scan(combine, list(xs), reverse), looped]
    return [y for ys in found for y in (*ys, *se.grad(T.sin(ys[-1]).sum(), list(xs)))]


def assert_equals_recur(name, length, reverse):
    rng = np.random.default_rng(length)
    found = run(
        partial(both_ways, name, reverse),
        *(rng.uniform(0, 1, (length, *each)) for each in COMBINERS[name][0]),
    )
    assert_close(found[: len(found) // 2], found[len(found) // 2 :], 1e-8)


@examples(quick=12, long=300)
@given(st.sampled_from(sorted(COMBINERS)), st.integers(1, 40) | st.integers(256, 400), st.booleans())
def test_associative_scan_equals_recur(name, length, reverse):
    with se.config.change(device="reference"):
        assert_equals_recur(name, length, reverse)


def test_associative_scan_in_chunks_equals_recur(device):
    assert_equals_recur("affine", 301, True)
