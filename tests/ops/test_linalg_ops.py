"""The ops of linear algebra against NumPy, and the rules that only higher derivatives reach."""

import numpy as np
import pytest

import scanengine.tensor as T
from scanengine.ops import linalg
from tests.numeric import assert_same, check_gradient, draw, run

A, B = draw(0, (2, 4, 4), (2, 4, 3))
A += 2 * np.eye(4)[[2, 0, 3, 1]] + np.eye(4)


@pytest.mark.parametrize("transposed", [False, True])
def test_solve(transposed):
    def build(a, b):
        return T.TensorVariable(linalg.solve(a._value, b._value, linalg.lu(a._value), transposed=transposed))

    assert_same(run(build, A, B, declared=True), np.linalg.solve(A.mT if transposed else A, B))
    check_gradient(build, A, B, declared=True)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_triangular_solve_reads_one_triangle(transposed):
    def build(a, b):
        return T.TensorVariable(linalg.solve_triangular(a._value, b._value, transposed=transposed))

    a = A + 2 * np.eye(4)
    expected = np.linalg.solve(np.tril(a).mT if transposed else np.tril(a), B)
    assert_same(run(build, a + np.triu(np.full((4, 4), np.nan), 1), B, declared=True), expected)
    check_gradient(build, a, B, declared=True)


def test_lu_takes_the_first_largest_pivot_and_leaves_earlier_multipliers_in_place():
    a = np.array([[1.0, 1, 1], [4, 0, 4], [-4, 2, 0]])
    factors = run(lambda a: T.TensorVariable(linalg.lu(a._value)), a, declared=True)
    assert factors.tolist() == [[4, 0, 4, 1], [0.25, 2, 4, 2], [-1, 0.5, -2, 2]]
