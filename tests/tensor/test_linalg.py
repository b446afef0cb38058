import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_close, assert_like_numpy, assert_same, check_gradient, draw, run


def everything(m, a, b):
    spread = a @ a.mT + m.eye(a.shape[-1], dtype=a.dtype)
    solutions = [m.linalg.solve(a, b), m.linalg.solve(a, b[:, 0]), m.linalg.inv(a)]
    return [
        *solutions,
        *m.linalg.slogdet(a),
        m.linalg.cholesky(spread),
        m.linalg.cholesky(spread, upper=True),
    ]


def operands(batch, n):
    """The largest elements lie off the diagonal, so that rows must be swapped."""
    a, b = draw(n, (*batch, n, n), (n, 2))
    return a + 3 * np.roll(np.eye(n), 1, 0), b


@pytest.mark.parametrize("batch", [(), (2, 3), (0,)])
@pytest.mark.parametrize("n", [0, 1, 2, 3, 7])
def test_values_are_numpys(n, batch):
    assert_like_numpy(everything, *operands(batch, n))


def test_on_every_device(device):
    arrays = [x.astype("float32") for x in operands((2,), 5)]
    assert_same(run(lambda *xs: everything(T, *xs), *arrays), everything(np, *arrays))


@pytest.mark.parametrize("declared", [False, True], ids=["unknown", "declared"])
def test_gradient(declared):
    check_gradient(lambda *xs: everything(T, *xs), *operands((2,), 3), declared=declared)


def test_third_derivative():
    check_gradient(lambda a: T.linalg.slogdet(a).logabsdet, operands((), 3)[0], order=3)


def test_the_sign_of_a_determinant_is_flat():
    assert not run(lambda a: se.grad(T.linalg.slogdet(a).sign, a), operands((), 3)[0]).any()


def test_a_zero_or_tiny_leading_element_is_not_the_pivot():
    a = np.array([[[0, 1], [1, 0]], [[1e-20, 1], [1, 1]]])
    assert_like_numpy(lambda m, a: [m.linalg.solve(a, np.array([1.0, 2])), *m.linalg.slogdet(a)], a)
    check_gradient(T.linalg.inv, a)


def test_batch_axes_broadcast():
    a, b = operands((3, 1), 2)[0], draw(1, (4, 2, 1))[0]
    assert_like_numpy(lambda m, a, b: m.linalg.solve(a, b), a, b)
    check_gradient(T.linalg.solve, a, b)


def test_integers_give_float64_and_float16_stays():
    a = np.array([[2, 1], [1, 3]])
    assert_same(run(T.linalg.inv, a), np.linalg.inv(a))
    assert_same(run(T.linalg.cholesky, a.astype("float16")), np.linalg.cholesky(a).astype("float16"))


def test_cholesky_reads_one_triangle():
    a = np.array([[4, np.nan], [2, 5]])
    assert_same(run(T.linalg.cholesky, a), [[2.0, 0], [1, 2]])


def test_matrices_that_have_no_answer():
    singular = np.array([[1.0, 2, 3], [2, 4, 6], [0, 0, 1]])
    sign, size, inverse, root = run(
        lambda a: [*T.linalg.slogdet(a), T.linalg.inv(a), T.linalg.cholesky(-a)], singular
    )
    assert (sign, size) == (0, -np.inf)
    assert not np.isfinite(inverse).all()
    assert np.isnan(root[0, 0])
    assert np.isnan(run(lambda a: T.linalg.slogdet(a)[1], singular * np.nan))


@pytest.mark.parametrize("declared", [False, True], ids=["unknown", "declared"])
def test_inside_a_step(declared):
    def build(matrices, start):
        return se.scan(lambda a, x: T.linalg.solve(a, x) + T.linalg.slogdet(a)[1], matrices, start)[0]

    matrices, start = operands((4,), 3)[0], np.ones(3)
    rows = [start]
    for a in matrices:
        rows.append(np.linalg.solve(a, rows[-1]) + np.linalg.slogdet(a)[1])
    assert_close([run(build, matrices, start, declared=declared)], [rows[1:]])
    check_gradient(build, matrices, start, declared=declared)


def test_only_shapes_need_checking():
    a, b = T.dtensor3(), T.dmatrix()
    schedule = se.function([a, b], [*everything(T, a, b)[2:], T.linalg.solve(a, b)]).explain(
        *operands((2,), 5)
    )
    assert "0 on integers, 0 by guards" in schedule


@pytest.mark.parametrize("shapes", [[(2, 3), (2,)], [(3, 3), (2,)], [(3,), (3,)], [(2, 3, 3), (4, 3, 1)]])
def test_shapes_that_do_not_fit_are_refused(shapes):
    with pytest.raises(se.ShapeError):
        run(T.linalg.solve, *draw(0, *shapes))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_norms_are_numpys(dtype):
    def norms(m, x):
        of_vectors = [m.linalg.norm(x, order, 1) for order in (None, 0, 1, 2, 3, -1, np.inf, -np.inf)]
        orders = (None, "fro", 1, -1, np.inf, -np.inf)
        of_matrices = [m.linalg.norm(x, order, (2, 0), keepdims=True) for order in orders]
        return [*of_vectors, *of_matrices, m.linalg.norm(x), m.linalg.norm(x[0], 1), m.linalg.norm(x[:0])]

    assert_like_numpy(norms, (draw(0, (2, 3, 4))[0] * 5).astype(dtype))


def test_a_norm_has_a_gradient_at_zero_too_and_refuses_what_it_cannot_do():
    check_gradient(lambda x: [T.linalg.norm(x, order, 0) for order in (1, 2, 3)], *draw(0, (3, 2)))
    x = T.matrix("x")
    assert se.grad(T.linalg.norm(x), x).eval({x: [[0, 0]]}).tolist() == [[0, 0]]
    with pytest.raises(ValueError, match="no norm of order 2 for a matrix"):
        T.linalg.norm(x, 2)
