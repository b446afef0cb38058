"""Integers near the ends of int64, where the executor and the kernels must agree on what overflows."""

import itertools

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T

MOST = 2**63 - 1
EXTREMES = [-MOST - 1, -(2**62), -3, -1, 1, 2, 2**62, MOST]
DATA = np.arange(1, 6, dtype="f")
x, (a, b, c) = T.vector("x"), (T.scalar(name, "int64") for name in "abc")


def test_a_slice_takes_any_bounds_and_step(device):
    f = se.function([x, a, b, c], [x[a:b:c], x[::MOST]])
    for bounds in itertools.product(EXTREMES, repeat=3):
        assert [each.tolist() for each in f(DATA, *bounds)] == [DATA[slice(*bounds)].tolist(), [1]]


def test_a_bound_that_overflows_still_gives_a_part_of_the_array(device):
    f = se.function([x, a, b], [x[: a // b], x[: a % b], x[: a - b], x[: a + b]])
    for pair in itertools.product(EXTREMES, repeat=2):
        for result in f(DATA, *pair):
            assert result.tolist() == DATA[: len(result)].tolist()


def test_counts_that_overflow_are_a_memory_error(device):
    with pytest.raises(MemoryError):
        se.function([x, a], T.repeat(x[:4], T.stack([a] * 4)))(DATA, 2**62)
    with pytest.raises(MemoryError):
        se.function([a], T.arange(a))(MOST)
