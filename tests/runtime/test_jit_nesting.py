"""A jit function means the same on arrays, on variables and inside another trace."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import scanengine as se
import scanengine.tensor as T
from tests.numeric import breadth_device, check_gradient  # noqa: F401

A = np.float64([1, 2, 3])


def test_jit_function_has_the_same_gradient_inside_another_trace(device):
    @se.jit
    def by_first(x, y):
        return se.grad((x * y).sum(), x)  # is y

    assert_allclose(by_first(A, 2 * A), 2 * A)
    assert_allclose(se.jit(lambda v: by_first(v, 2 * v))(A), 2 * A)


def through_a_loop(x, y):
    last, _ = se.recur(lambda h, x_t: (T.sin(h * x_t + y.sum()), None), y[0], x)
    return se.grad(last, x) + se.grad(last, y)


DERIVATIVES = {
    "first": lambda x, y: se.grad((x * x * y).sum(), x),
    "second": lambda x, y: se.grad((x * x * y).sum(), y),
    "twice": lambda x, y: se.grad(se.grad((x**3 * y).sum(), x).sum(), x),
    "jacobian": lambda x, y: se.jacobian(x * x * y, x).sum(0),
    "hessian": lambda x, y: se.hessian((x**3 * y).sum(), x).sum(0),
    "pushforward": lambda x, y: se.pushforward(x * x * y, x, y),
    "loop": through_a_loop,
    "branch": lambda x, y: se.grad(se.ifelse(x[0] > 0, x * x * y, y).sum(), x),
}
ARGUMENTS = {
    "the same twice": lambda v: (v, v),
    "second from first": lambda v: (v, 2 * v),
    "first from second": lambda v: (v * v, v),
    "a view": lambda v: (v, v[::-1]),
}


@pytest.mark.parametrize("arguments", ARGUMENTS)
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_arguments_are_independent_however_the_caller_made_them(derivative, arguments):
    f, make, v = se.jit(DERIVATIVES[derivative]), ARGUMENTS[arguments], T.dvector("v")
    want = f(*make(A))
    assert_allclose(se.jit(lambda v: f(*make(v)))(A), want)
    assert_allclose(f(*make(v)).eval({v: A}), want)
    assert_allclose(se.jit(lambda rows: se.map(lambda v: f(*make(v)), rows)[0])(A[None]), [want])


@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_an_outer_gradient_flows_through_the_arguments(derivative):
    check_gradient(lambda v: se.jit(DERIVATIVES[derivative])(v, T.sin(v)), A / 4, order=1)


def test_an_argument_is_independent_of_what_the_function_closes_over():
    def outer(v):
        slope = se.jit(lambda x: se.grad((x * v * v).sum(), x))(v)
        return slope, se.grad(slope.sum(), v)

    assert_allclose(se.jit(outer)(A), [A * A, 2 * A])


def test_a_gradient_by_a_shared_variable_does_not_look_behind_the_arguments():
    w = se.shared(A)
    f = se.jit(lambda x: se.grad((x * w).sum(), w))
    assert_allclose([f(3 * A), se.jit(lambda: f(3 * w))(), f(w).eval()], [3 * A, 3 * A, A])


def test_leaves_of_a_nest_and_numbers_are_independent_too():
    f = se.jit(lambda p: se.grad(p["a"] * p["b"], p["a"]))
    assert se.jit(lambda v: f({"a": v, "b": v}))(3.0) == f({"a": 3.0, "b": 3.0}) == 3
    assert se.jit(lambda: f({"a": 0.1, "b": 0.1}))() == f({"a": 0.1, "b": 0.1}) == 0.1


def test_an_integer_argument_is_still_a_size():
    assert se.jit(lambda x: se.jit(lambda n: T.ones(n))(x.shape[0]) + x)(A).tolist() == [2, 3, 4]
