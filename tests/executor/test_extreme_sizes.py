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


def test_a_remainder_is_exact(device):
    f = se.function([x, a, b], x[: a % b])
    for n, by in itertools.product(EXTREMES, repeat=2):
        assert f(DATA, n, by).tolist() == DATA[: n % by].tolist()


def test_counts_that_overflow_are_a_memory_error(device):
    with pytest.raises(MemoryError):
        se.function([x, a], T.repeat(x[:4], T.stack([a] * 4)))(DATA, 2**62)
    with pytest.raises(MemoryError):
        se.function([a], T.arange(a))(MOST)


NOW = 1_800_000_000 * 10**9  # in nanoseconds
TABLE = np.arange(80, dtype="f").reshape(10, 8)
OF_TWO_TIMES = {
    "rows": lambda xp, table, start, stop: xp.ones((stop - start, 8)).cumsum(0),
    "square": lambda xp, table, start, stop: xp.ones((stop - start, stop - start)).cumsum(0),
    "cube": lambda xp, table, start, stop: xp.ones((stop - start,) * 3).cumsum(1),
    "range": lambda xp, table, start, stop: xp.arange((stop - start) * 8),
    "slice": lambda xp, table, start, stop: table.ravel()[: (stop - start) * 8],
    "window": lambda xp, table, start, stop: table.ravel()[(stop - start) * 8 :][:4],
    "row": lambda xp, table, start, stop: table[stop - start],
    "reshape": lambda xp, table, start, stop: table[:3].reshape((8, stop - start)).sum(1),
    "remainder": lambda xp, table, start, stop: table.ravel()[: (stop - stop // 5 * 5) * 8],
}


@pytest.mark.parametrize("case", OF_TWO_TIMES)
def test_a_small_difference_of_huge_integers_is_a_size(case, device):
    of, table = OF_TWO_TIMES[case], T.matrix("table")
    sums, _ = se.scan(lambda *times: of(T, table, *times).sum(), [T.stack([a, a]), T.stack([b, b])])
    f = se.function([table, a, b], [of(T, table, a, b), sums], on_unused_input="ignore")
    for start in (NOW, -NOW, MOST - 3, -MOST - 1):
        wanted = of(np, TABLE, start, start + 3)
        assert [each.tolist() for each in f(TABLE, start, start + 3)] == [wanted.tolist(), [wanted.sum()] * 2]


def test_the_huge_integer_that_is_subtracted_may_become_a_constant(device):
    f = se.function([b], T.ones((b - a, 8)).cumsum(0), givens={a: T.constant(np.int64(NOW))})
    assert f(NOW + 3).tolist() == np.ones((3, 8)).cumsum(0).tolist()


@pytest.mark.parametrize(("gap", "rank"), [(2**61, 1), (5 * 10**9, 2), (7 * 10**9, 2), (10**7, 3)])
def test_a_large_difference_of_huge_integers_is_a_memory_error(gap, rank, device):
    f = se.function([a, b], T.ones((*[b - a] * rank, 8)).cumsum(0))
    with pytest.raises(MemoryError):
        f(NOW, NOW + gap)
