import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_same, check_gradient, draw, run


def test_the_checker_catches_a_wrong_gradient_of_either_order():
    with pytest.raises(AssertionError):
        check_gradient(lambda x: x * se.disconnected_grad(x), *draw(0, 3), order=1)

    def flat_square(x):
        held = se.disconnected_grad(x)
        return held * (2 * x - held)

    check_gradient(flat_square, *draw(0, 3), order=1)
    with pytest.raises(AssertionError):
        check_gradient(flat_square, *draw(0, 3), order=2)


def test_any_order():
    x = T.dscalar()
    derivatives = [x**5]
    for _ in range(6):
        derivatives.append(se.grad(derivatives[-1], x))
    assert se.function([x], derivatives)(2) == [32, 80, 160, 240, 240, 120, 0]


def test_the_result_has_the_form_of_wrt_and_the_dtype_of_each_variable():
    a, b = T.scalar(dtype="float16"), T.dscalar()
    gradients = se.grad(a * b, (a, b, a))
    assert isinstance(gradients, tuple)
    assert [g.dtype for g in gradients] == ["float16", "float64", "float16"]
    assert se.grad(a * b, []) == []


def test_a_computed_variable_counts_only_its_own_uses():
    def build(x):
        same, square = x.reshape(x.shape), x * x
        return se.grad((3 * same + 5 * square + x).sum(), [same, square, x])

    assert_same(run(build, [2.0]), [[3.0], [5.0], [24.0]])


def test_what_is_held_constant():
    def build(x):
        y = x * x
        return [*se.grad(y * x, [x, y], consider_constant=[y]), se.grad(se.disconnected_grad(y) * x, x)]

    assert_same(run(build, 3.0), [9.0, 3.0, 9.0])


def test_known_grads_continue_a_gradient_from_the_middle():
    def build(x):
        y = T.sin(x)
        return se.grad(x.sum(), x, known_grads={y: x})

    [x] = draw(1, 3)
    assert_same(run(build, x), 1 + x * np.cos(x))


def test_a_disconnected_variable_is_an_error_a_warning_or_zeros():
    x, y = T.vector("x"), T.vector("y")
    cost = x.sum() * y.shape[0]
    with pytest.raises(ValueError, match="does not depend on <y"):
        se.grad(cost, y)
    with pytest.warns(UserWarning, match="does not depend") as caught:
        se.grad(cost, y, disconnected_inputs="warn")
    assert caught[0].filename == __file__
    assert se.grad(cost, y, disconnected_inputs="ignore").eval({x: [1], y: [1, 2]}).tolist() == [0, 0]


def test_through_integers_the_gradient_is_zero():
    def build(x, k):
        return [
            se.grad(x.astype("int32").sum() * 0.5, x),
            se.grad(x.argmax(), x),
            *se.grad((x * k).sum(), [k, x]),
        ]

    assert_same(run(build, [1.5], 2), [[0.0], [0.0], np.float32(0), [2.0]])


def test_grad_clip_changes_only_the_gradient():
    def build(x):
        y = se.grad_clip(x, -1, 2)
        return [y, se.grad((y * y).sum() / 2, x)]

    assert_same(run(build, [-3.0, 0.5, 3]), [[-3.0, 0.5, 3], [-1.0, 0.5, 2]])


def test_a_deep_graph_needs_no_recursion():
    def build(x):
        y = x
        for _ in range(1500):
            y = -y
        return se.grad(y, x)

    assert run(build, 1.0) == 1


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda x: se.grad(x, x), TypeError, "scalar variable"),
        (lambda x: se.grad(1.0, x), TypeError, "scalar variable"),
        (lambda x: se.grad(x.sum(), np.ones(2)), TypeError, "wrt must be a variable"),
        (
            lambda x: se.grad(x.sum(), x, disconnected_inputs="zero"),
            ValueError,
            "'raise', 'warn' or 'ignore'",
        ),
        (lambda x: se.grad(None, x), ValueError, "a cost or known_grads"),
        (lambda x: se.grad_clip(x, 1, -1), ValueError, "low <= high"),
    ],
)
def test_misuse(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse(T.vector("x"))


def test_a_dict_of_variables_gets_a_dict_of_derivatives():
    def derivatives(p):
        cost = p["a"] * p["b"] ** 2
        return se.grad(cost, p), se.hessian(cost, p), se.pushforward(cost, p, {"b": 1, "a": 0})

    assert se.jit(derivatives)({"a": 2.0, "b": 3.0}) == ({"a": 9, "b": 12}, {"a": 0, "b": 4}, 12)
