"""Large, cheap states are computed again for the gradient, and not stored at every step."""

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T

HEADS, WIDTH = 3, 40


def linear_attention(state, row):
    q, k, v = row
    s = 0.9 * state[0] + k[:, :, None] * v[:, None, :]
    return (s, state[1]), T.einsum("hk,hkv->hv", q, s)


def delta_rule(state, row):
    q, k, v = row
    s = state[0] + k[:, :, None] * (v - T.einsum("hk,hkv->hv", k, state[0]))[:, None, :]
    return (s, state[1]), T.einsum("hkv,hv->hk", s, q)


def two_states(state, row):
    q, k, v = row
    s, u = T.tanh(state[0] * state[1] + k[:, :, None]), 0.5 * state[1] + T.sin(state[0]) * v[:, None, :]
    return (s, u), (s * u * q[:, None, :]).sum((1, 2))


def gradients(step, order=1, reverse=False):
    def model(start, *rows):
        def cost():
            (last, _), ys = se.recur(step, (start, T.cos(start)), rows, reverse=reverse)
            return (ys**2).sum() + T.sin(last).sum()

        total = cost() if order == 1 else (se.grad(cost(), start) ** 2).sum()
        return [total, *se.grad(total, [start, *rows])]

    return model


def arguments(steps):
    rng = np.random.default_rng(steps)
    return rng.normal(size=(HEADS, WIDTH, WIDTH)) / 4, *rng.normal(size=(3, steps, HEADS, WIDTH)) / WIDTH**0.5


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("order", "reverse"), [(1, False), (1, True), (2, False)])
@pytest.mark.parametrize("step", [linear_attention, delta_rule, two_states])
def test_gradients_are_the_same_for_any_number_of_steps(step, order, reverse, threads):
    with se.config.change(threads=threads):
        f, oracle = (se.jit(gradients(step, order, reverse), device=x) for x in ("cpu", "reference"))
        for steps in (33, 0, 1, 32, 70):
            for got, wanted in zip(f(*arguments(steps)), oracle(*arguments(steps)), strict=True):
                np.testing.assert_allclose(got, wanted, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("step", [linear_attention, delta_rule, two_states])
def test_the_history_of_a_large_state_is_not_stored(step):
    f, (start, *rows) = se.jit(gradients(step), device="cpu"), arguments(1000)
    f(start, *rows)
    assert f.stats.peak_bytes < 0.4 * 1000 * start.nbytes


@pytest.mark.parametrize("every", [2, 3, 7])
def test_a_strided_slice_of_a_history_is_right(every, compiled_device):
    def model(start, xs):
        return se.recur(lambda h, x: (T.sin(h) + x, h), start, xs)[1][::every]

    f, oracle = se.jit(model), se.jit(model, device="reference")
    for steps in (0, 1, 6, 7, 22):
        data = np.linspace(0, 1, 80), np.random.default_rng(0).normal(size=(steps, 80))
        np.testing.assert_allclose(f(*data), oracle(*data))


def test_a_segment_writes_its_gradients_where_they_belong():
    explanation = se.jit(gradients(linear_attention), device="cpu").explain(*arguments(100))
    assert "`linear_attention`, ? steps" in explanation and "copy over [?" not in explanation
