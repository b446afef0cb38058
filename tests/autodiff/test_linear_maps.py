import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.graph.node import Scope
from scanengine.ops.elementwise import multiply
from scanengine.ops.leaves import parameter, step_parameter
from scanengine.ops.scan import Carry, Scan
from tests.numeric import assert_close, assert_same, check_gradient, draw, numeric_grads, run


def looped(x, w, **options):
    return se.scan(lambda x_t, h: T.tanh(h @ w + x_t), x, x[0], **options)[0]


def plain(x, w):
    rows = [x[0]]
    for x_t in x:
        rows.append(np.tanh(rows[-1] @ w + x_t))
    return np.array(rows[1:])


def numeric_jacobians(function, *arrays):
    shape = function(*arrays).shape
    rows = [numeric_grads(lambda *xs, at=at: function(*xs)[at], *arrays) for at in np.ndindex(shape)]
    return [
        np.reshape(each, shape + x.shape) for each, x in zip(zip(*rows, strict=True), arrays, strict=True)
    ]


def test_jacobian_and_pushforward_of_a_loop(device):
    def build(x, w, dx, dw):
        h = looped(x, w)
        return [*se.jacobian(h, [x, w]), se.pushforward(h, [x, w], [dx, dw])]

    x, w, dx, dw = arrays = draw(1, (3, 2), (2, 2), (3, 2), (2, 2))
    by_x, by_w = numeric_jacobians(plain, x, w)
    assert_close(run(build, *arrays), [by_x, by_w, np.tensordot(by_x, dx) + np.tensordot(by_w, dw)])


def test_hessian_of_a_loop():
    x, w = draw(2, (3, 2), (2, 2))
    f = se.jit(lambda w: se.grad(looped(T.constant(x), w)[-1].sum(), w))
    got = run(lambda x, w: se.hessian(looped(x, w)[-1].sum(), [w]), x, w)
    assert_close(got, numeric_jacobians(f, w))


def test_hessian_of_a_linear_cost_is_zero():
    assert_same(run(lambda x: se.hessian(x.sum(), x), np.ones(2)), np.zeros((2, 2)))


@pytest.mark.parametrize("options", [{}, {"checkpoint": 2}], ids=str)
def test_they_can_be_differentiated(options):
    def build(x, w):
        h = looped(x, w, **options)
        return [se.jacobian(h[-1], w), se.pushforward(h, w, w * w)]

    check_gradient(build, *draw(3, (3, 2), (2, 2)), order=1)


def test_jacobian_inside_a_step():
    def build(x):
        return se.map(lambda row: se.jacobian(row * row[0], row), x)[0]

    assert_same(run(build, [[2.0, 3], [1, 5]]), [[[4.0, 0], [3, 2]], [[2, 0], [5, 1]]])


def test_scalars_empty_arrays_and_integers():
    def build(x):
        jacobians = [se.jacobian(y, x) for y in (x.sum(), x[:0], x.astype("int32"), x)]
        return [*jacobians, *se.pushforward([x, x, x > 0], x, x)]

    x = np.array([1.0, 2])
    want = [np.ones(2), np.zeros((0, 2)), np.zeros((2, 2)), np.eye(2), x, x, np.zeros(2, "float32")]
    assert_same(run(build, x), want)


def test_pushforward_through_early_stopping():
    def build(start):
        h, _ = se.scan(lambda h: (h * h, se.until(h > 3)), outputs_info=start, n_steps=9)
        return se.pushforward(h, start, 1)

    assert_same(run(build, 2.0), [4.0, 32])


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda x: se.jacobian([x], x), TypeError, "one variable"),
        (lambda x: se.jacobian(x, T.vector()), ValueError, "does not depend"),
        (lambda x: se.jacobian(x, x, mode="fast"), ValueError, "no mode 'fast'"),
        (lambda x: se.hessian(x, x), TypeError, "scalar variable"),
        (lambda x: se.pushforward(x, [x], [x, x]), ValueError, "2 tangent"),
        (lambda x: se.pushforward(x, x, x[0]), se.ShapeError, "pushforward"),
    ],
)
def test_misuse(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse(T.vector("x"))


@pytest.mark.parametrize(
    "options", [{"truncate_gradient": 2}, {"go_backwards": True}, {"checkpoint": 2}], ids=str
)
def test_pushforward_is_the_transpose_of_grad(options):
    def build(x, w, dx, dw):
        h = looped(se.grad_clip(x, -99, 99), w, **options)
        by_x, by_w = se.grad(T.sin(h).sum(), [x, w])
        return [se.pushforward(T.sin(h).sum(), [x, w], [dx, dw]), (by_x * dx).sum() + (by_w * dw).sum()]

    forward, backward = run(build, *draw(4, (5, 2), (2, 2), (5, 2), (2, 2)))
    assert_close([forward], [backward], 1e-12)


def test_pushforward_through_a_loop_stores_no_history(device):
    x, steps = T.dvector("x"), T.lscalar("steps")
    last, _ = se.recur(lambda h, _: (T.sin(h) + x, None), x, length=steps)
    f = se.function([x, steps], se.pushforward(last.sum(), x, x))
    f(np.ones(100), 500)
    assert f.stats.peak_bytes < 20 * 800


def test_a_loop_built_from_primitives_offers_its_residuals():
    x, scope = T.dscalar("x"), Scope()
    state = parameter(scope, *x._value.type)
    [final], _, _ = Scan(step_parameter(scope), 3, (Carry(state, x._value, multiply(state, state)),)).run()
    assert se.grad(T.TensorVariable(final), x).eval({x: 2}) == 8 * 2**7


@pytest.mark.parametrize("mode", ["forward", "reverse", "auto"])
def test_every_mode_gives_the_jacobian(mode, device):
    x, w = draw(5, (6, 2), (2, 2))
    got = run(
        lambda x, w: [*se.jacobian(h := looped(x, w), [x, w], mode=mode), se.jacobian(h, w, mode=mode)], x, w
    )
    assert_close(got, [*(want := numeric_jacobians(plain, x, w)), want[1]])


def test_auto_gives_reverse_modes_values():
    def build(a):
        clipped = se.grad_clip(a, -1, 1) * np.array([1.0, 5, -7])
        from_zero, _ = se.scan(lambda h: T.sqrt(h) + a, outputs_info=np.float64(0), n_steps=2)
        return [se.jacobian(clipped, a), se.jacobian(from_zero, a)]

    assert_same(run(build, 4.0), [[1.0, 1, -1], [1, 1.25]])
