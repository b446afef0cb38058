import pickle

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_close, assert_same, check_gradient, draw, run


@se.custom_vjp
def spike(x):
    return (x > 0).astype(x.dtype)


spike.defvjp(lambda x: (spike(x), x), lambda x, g: (g / (1 + abs(x)) ** 2,))


@se.custom_vjp
def polar(point, scale):
    return {"xy": (scale * T.cos(point["angle"]), scale * T.sin(point["angle"])), "is_up": point["angle"] > 0}


def polar_backward(residuals, g):
    (x, y), scale = residuals
    return {"angle": g["xy"][1] * x - g["xy"][0] * y}, ((g["xy"][0] * x + g["xy"][1] * y) / scale).sum()


polar.defvjp(lambda point, scale: ((out := polar(point, scale)), (out["xy"], scale)), polar_backward)


@pytest.mark.parametrize("checkpoint", [None, 2])
def test_a_surrogate_gradient_in_a_step_under_vmap(checkpoint, device):
    def straight_through(x):
        return se.disconnected_grad((x > 0) - x / (1 + abs(x))) + x / (1 + abs(x))

    def build(w, xs):
        def cost(fire):
            def neuron(xs):
                def step(v, x):
                    return v * 0.9 + w * x - fire(v - 0.2), fire(v - 0.2)

                return se.recur(step, xs[0], xs, checkpoint=checkpoint)[1].sum()

            return se.vmap(neuron)(xs).sum()

        return [se.grad(cost(fire), w) for fire in (spike, straight_through)]

    got, want = run(build, *draw(0, (), (3, 6)))
    assert_close([got], [want], 1e-10)
    assert abs(got) > 0.01


def test_nests_several_results_and_higher_orders():
    def build(angle, scale):
        out = polar({"angle": angle}, scale)
        return [out["xy"][0] * out["is_up"], out["xy"][1], polar({"angle": angle * scale}, scale)["xy"][1]]

    check_gradient(build, *draw(1, (3,), ()), order=3)


def test_a_second_derivative_uses_the_rule_where_the_forward_rule_calls_the_function():
    f = se.custom_vjp(lambda x: x * x)
    f.defvjp(lambda x: (f(x), f(x)), lambda y, g: (g * y,))
    assert_same(run(lambda x: [se.grad(f)(x), se.grad(se.grad(f))(x)], 3.0), [9.0, 9.0])


def test_a_backward_rule_may_call_the_function_and_hold_a_loop():
    f = se.custom_vjp(lambda x: se.recur(lambda s, x: (s + x, s + x), 0 * x[0], x)[1])
    f.defvjp(lambda x: (f(x), None), lambda _, g: (f(g[::-1])[::-1],))
    check_gradient(lambda xs: se.map(f, xs)[0], *draw(2, (2, 3)))


def test_the_rule_sees_all_cotangents_at_once_and_static_arguments_first():
    both = se.custom_vjp(lambda limit, x: (x, 2 * x), nondiff_argnums=[0])
    both.defvjp(lambda limit, x: ((x, 2 * x), ()), lambda limit, _, g: (T.minimum(g[0] + 2 * g[1], limit),))
    assert_same(run(lambda x: se.grad(sum(both(2.5, x)), x), 1.0), 2.5)


def test_the_residuals_belong_to_the_draws_of_the_result():
    stream = se.RandomStream(0)
    noisy = se.custom_vjp(lambda x: x * stream.uniform(dtype="float64"))
    noisy.defvjp(lambda x: (x * (u := stream.uniform(dtype="float64")), u), lambda u, g: (g * u,))
    value, slope = run(lambda x: list(se.value_and_grad(noisy)(x)), 1.0)
    assert value == slope


def test_the_rule_goes_with_a_pickle_and_through_givens():
    x, other = T.dvector("x"), T.dvector("other")
    x, other, y = pickle.loads(pickle.dumps([x, other, spike(x).sum()]))
    assert_same(se.function([other], se.grad(y, x), givens={x: other[1:]})([9, 1, -3]), [1 / 4, 1 / 16])


def test_forward_mode_is_an_error_and_auto_avoids_it():
    x = T.dscalar("x")
    y = spike(x * np.ones(3))
    for forward in (lambda: se.pushforward(y, x, 1), lambda: se.jacobian(y, x, mode="forward")):
        with pytest.raises(TypeError, match=r"forward mode cannot go through .* test_custom_vjp\.py"):
            forward()
    assert_same(se.jacobian(y, x).eval({x: 1}), [0.25] * 3)


def test_a_gradient_for_what_it_closes_over_is_refused():
    x, w = T.dscalar("x"), se.shared(2.0)
    f = se.custom_vjp(lambda x: x * w)
    f.defvjp(lambda x: (x * w, None), lambda _, g: (g * w,))
    assert se.grad(f(x), x).eval({x: 1}) == 2
    with pytest.raises(ValueError, match="closes over"):
        se.grad(f(x), w)


@pytest.mark.parametrize(
    ("forward", "backward", "error", "words"),
    [
        (lambda x, y: x, None, TypeError, r"must return a pair \(result, residuals\)"),
        (lambda x, y: ((x, x), ()), None, TypeError, r"returned \(\*, \*\), but the function returns \*"),
        (None, lambda _, g: g, TypeError, r"as in \(\*, \*\), but returned \*"),
        (None, lambda _, g: (g,), TypeError, "a cotangent or None for each argument"),
        (None, lambda _, g: (g, g[1:]), se.ShapeError, "must be 3 for the cotangent of `y`"),
        (None, lambda _, g: (g.sum(), None), se.ShapeError, "number of axes for the cotangent of `x`"),
    ],
)
def test_a_wrong_rule(forward, backward, error, words):
    f = se.custom_vjp(lambda x, y: x + y)
    with pytest.raises(TypeError, match="no rules yet"):
        f(1, 2)
    f.defvjp(forward or (lambda x, y: (x + y, None)), backward or (lambda _, g: (g, g)))
    with pytest.raises(error, match=words):
        f(T.ones(3), T.ones(3))
