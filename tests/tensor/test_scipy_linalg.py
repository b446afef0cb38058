import itertools

import numpy as np
import pytest
import scipy.linalg

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_close, assert_same, check_gradient, draw, numeric_grads, run


def assert_like_scipy(expression, *arrays):
    for declared in (False, True):
        got = run(lambda *xs: expression(T.linalg, *xs), *arrays, declared=declared)
        assert_same(got, expression(scipy.linalg, *arrays))


def triangular_solves(m, a, b):
    options = itertools.product([0, "T"], [False, True], [False, True])
    by_factors = [m.cho_solve((a, lower), b) for lower in (False, True)]
    return [*(m.solve_triangular(a, b, *each) for each in options), *by_factors]


@pytest.mark.parametrize("shapes", [[(3, 3), (3,)], [(2, 1, 3, 3), (4, 3, 2)], [(9, 9), (9, 2)]], ids=str)
def test_triangular_solves(shapes):
    a, b = draw(0, *shapes)
    assert_like_scipy(triangular_solves, a + 3 * np.eye(a.shape[-1]), b)


def test_block_diag():
    assert_like_scipy(
        lambda m, *xs: [m.block_diag(*xs[:count]) for count in (1, 3, 5)],
        *draw(1, (2, 3), 2, (), (0, 2), (4, 1, 1)),
    )


def functions(m, a, q):
    return [
        m.det(a),
        m.expm(a),
        m.expm(30 * (a - a.mT)),
        *(m.solve_discrete_lyapunov(x, q) for x in (a / 4, 3 * a)),
    ]


@pytest.mark.parametrize("shapes", [[(1, 1), (1, 1)], [(2, 3, 3), (3, 3)], [(7, 7), (2, 7, 7)]], ids=str)
def test_determinants_exponentials_and_lyapunov_equations(shapes):
    assert_like_scipy(functions, *draw(2, *shapes))


def test_in_a_step_under_vmap_with_a_gradient(device):
    def cost(a, times):
        def step(x, time):
            return T.linalg.expm(a * time) @ x, T.linalg.det(x)

        x, volumes = se.recur(step, T.linalg.solve_discrete_lyapunov(a / 2, T.eye(2)), times)
        return x.sum() + volumes.sum()

    def plain(a, times):
        moved = [
            scipy.linalg.expm(a * t) @ scipy.linalg.solve_discrete_lyapunov(a / 2, np.eye(2))
            for t in (0, *times.cumsum())
        ]
        return moved[-1].sum() + np.linalg.det(moved[:-1]).sum()

    a, times = np.array([[-0.3, 1], [-1.2, -0.1]]), np.array([[0.1, 9.0], [4.0, 0.0]])
    values, slopes = se.jit(se.vmap(se.value_and_grad(cost), (None, 0)))(a, times)
    assert_same(values, [plain(a, row) for row in times])
    assert_close(slopes, [numeric_grads(lambda a, row=row: plain(a, row), a)[0] for row in times])


@pytest.mark.parametrize("n", [2, 7])
def test_gradients(n):
    def build(a, q):
        solves = triangular_solves(T.linalg, a + 3 * T.eye(n), q)[::3]
        return [
            *solves,
            *functions(T.linalg, a / 2, q)[:2],
            T.linalg.solve_discrete_lyapunov(a / 4, q),
            T.linalg.block_diag(a, q[0]),
        ]

    check_gradient(build, *draw(3, (n, n), (n, n)), tol=1e-5)


def test_the_gradient_of_a_singular_determinant_is_its_cofactors():
    a = np.array([[[1.0, 2], [2, 4]], [[0, 3], [0, 0]], [[0, 0], [0, 0]]])
    got = run(lambda a: [T.linalg.det(a), se.grad(T.linalg.det(a).sum(), a)], a)
    assert got[0].tolist() == [0, 0, 0]
    assert_same(got[1], a[:, ::-1, ::-1] * [[1, -1], [-1, 1]])


def test_extreme_matrices():
    a = np.array([np.diag([1e200, -1e200]), np.diag([-1e3, 0]), np.full((2, 2), np.nan)])
    determinants, exponentials = run(lambda a: [T.linalg.det(a), T.linalg.expm(a[1:])], a)
    assert_same([determinants, exponentials], [[-np.inf, 0, np.nan], [np.diag([0.0, 1]), a[2]]])
    assert_same(run(lambda a: [T.linalg.det(a), T.linalg.expm(a)], np.eye(0)), [1.0, np.eye(0)])


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda a: T.linalg.expm(a[1:]), se.ShapeError, "expm, which needs a square matrix"),
        (lambda a: T.linalg.det(a[0]), se.ShapeError, "wrong number of axes for det"),
        (lambda a: T.linalg.solve_triangular(a, a[1:]), se.ShapeError, "mismatch in solve_triangular"),
        (lambda a: T.linalg.solve_triangular(a, a, "L"), ValueError, "trans must be"),
        (lambda a: T.linalg.cho_solve(a, a), TypeError, "whether it is lower"),
        (lambda a: T.linalg.solve_discrete_lyapunov(a, a[:, 1:]), se.ShapeError, "mismatch in solve_disc"),
        (lambda a: T.linalg.solve_discrete_lyapunov(a, a, "fast"), ValueError, "method must be"),
    ],
)
def test_misuse(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(T.tensor("a", shape=(3, 3)))
