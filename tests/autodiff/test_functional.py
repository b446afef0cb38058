import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_same, run


def test_nests_argnums_aux_and_unused_arguments():
    def cost(params, unused, x, *, scale):
        return scale * (params["w"][0] * x).sum(), {"x": x}

    f = se.jit(se.value_and_grad(cost, (0, 1, -1), has_aux=True))
    (value, aux), (params, unused, x) = f(
        {"w": [np.ones(2)], "b": None}, np.ones(3), np.float64([1, 2]), scale=3
    )
    assert_same(
        [value, aux["x"], params["w"][0], unused, x], [9.0, [1.0, 2], [3.0, 6], np.zeros(3), [3.0, 3]]
    )
    assert params["b"] is None


def test_what_it_closes_over_is_fixed_for_that_derivative_only():
    def inner(x):
        return se.grad(lambda y: x * x * y * y)(x)

    assert_same(run(lambda x: [inner(x), se.grad(inner)(x), se.grad(inner(x), x)], 2.0), [16.0, 24.0, 24.0])


def test_one_variable_passed_twice_is_two_arguments():
    assert_same(run(lambda x: list(se.grad(lambda a, b: a * b * b, argnums=(0, 1))(x, x)), 3.0), [9.0, 18.0])


def test_a_cost_takes_any_nest_as_wrt():
    a, b = T.constant(np.float64(2)), T.constant(np.float64(3))
    found = se.grad(a * b, {"pair": (a, [b]), "none": None})
    assert (found["pair"][0].eval(), found["pair"][1][0].eval(), found["none"]) == (3, 2, None)


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda x: se.grad(T.sin)(x), "scalar variable"),
        (lambda x: se.grad(lambda x: (x.sum(), x))(x), "has_aux=True"),
        (lambda x: se.grad(T.sum, has_aux=True)(x), "must return a pair"),
        (lambda x: se.grad(T.sum, 1)(x), "got 1 positional"),
        (lambda x: se.grad(T.sum, x), "takes argnums, not variables"),
        (lambda x: se.grad(T.sum)(x.astype("int32")), "`x` is int32"),
        (lambda x: se.grad(T.argmax)(x), "cost must be a float"),
        (lambda x: se.grad(T.sum)("x"), "neither an array nor a number"),
        (lambda x: se.grad(x.sum(), x, has_aux=True), r"are for grad\(fn\)"),
    ],
)
def test_misuse(misuse, words):
    with pytest.raises(TypeError, match=words):
        misuse(T.vector())
