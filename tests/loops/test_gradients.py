"""Gradients through loops, against differences of NumPy loops."""

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_close, assert_same, check_gradient, draw, numeric_grads, run


def test_truncated_gradient_covers_only_the_last_steps(device):
    """With truncate_gradient=k, only the last k steps add to any gradient."""
    x = T.tensor3("x", dtype="float64")
    u = T.matrix("u", dtype="float64")
    w = T.matrix("w", dtype="float64")
    h0 = T.matrix("h0", dtype="float64")
    h, _ = se.scan(
        lambda drive, h, w: T.dot(h, w) + drive,
        sequences=[T.dot(x, u)],
        outputs_info=[h0],
        non_sequences=[w],
        truncate_gradient=2,
    )
    f = se.function([x, u, w, h0], se.grad(T.sum(h), [x, w]))
    xs, us, ws, start = draw(6, (6, 2, 4), (4, 3), (3, 3), (2, 3))
    frozen = start
    for x_t in xs[:-2]:
        frozen = frozen @ ws + x_t @ us

    def tail_cost(x, w):
        state, total = frozen, 0.0
        for x_t in x[-2:]:
            state = state @ w + x_t @ us
            total += state.sum()
        return total

    assert_close(f(xs, us, ws, start), numeric_grads(tail_cost, xs, ws))


def test_nested_scan_seeded_from_its_own_first_row(device):
    """Gradients pass through an inner loop that starts from row 0 of its input."""
    x = T.tensor3("x", dtype="float64")
    w = T.matrix("w", dtype="float64")

    def summarise(block, w):
        h, _ = se.scan(
            lambda row, h, w: T.tanh(T.dot(h, w)) + row,
            sequences=[block[1:]],
            outputs_info=[block[0]],
            non_sequences=[w],
        )
        return h[-1]

    y, _ = se.map(summarise, sequences=[x], non_sequences=[w])
    f = se.function([x, w], se.grad(T.sum(y * y), [x, w]))

    def cost(x, w):
        total = 0.0
        for block in x:
            state = block[0]
            for row in block[1:]:
                state = np.tanh(state @ w) + row
            total += np.sum(state * state)
        return total

    for rows in (4, 2):
        args = draw(7, (3, rows, 2), (2, 2))
        assert_close(f(*args), numeric_grads(cost, *args))


def test_padding_removed_by_where_never_reaches_the_gradient(device):
    """NaN or infinite padding that where() replaces leaves gradients untouched."""
    x = T.matrix("x", dtype="float64")
    keep = T.matrix("keep", dtype="bool")
    w = T.scalar("w", dtype="float64")

    def step(x_t, keep_t, h, w):
        clean = T.where(keep_t, x_t, 0.0)
        return T.where(keep_t, T.tanh(w * (h + clean)), h)

    h0 = T.vector("h0", dtype="float64")
    h, _ = se.scan(step, sequences=[x, keep], outputs_info=[h0], non_sequences=[w])
    f = se.function([x, keep, w, h0], se.grad(T.sum(h[-1]), [x, w, h0]))
    lengths = [4, 2, 1, 0]

    def cost(x, w, h0):
        total = 0.0
        for column, length in enumerate(lengths):
            state = h0[column]
            for x_t in x[:length, column]:
                state = np.tanh(w * (state + x_t))
            total += state
        return total

    xs, ws, start = draw(10, (4, 4), (), (4,))
    mask = np.arange(4)[:, None] < np.array(lengths)
    want = numeric_grads(cost, xs, ws, start)
    for filler in (np.nan, np.inf):
        assert_close(f(np.where(mask, xs, filler), mask, ws, start), want)


def test_saturated_gate_has_a_finite_gradient(device):
    """A float32 sigmoid gate driven past the range of exp gives no NaN."""
    z = T.matrix("z", dtype="float32")
    c0 = T.vector("c0", dtype="float32")
    c, _ = se.scan(
        lambda z_t, c: T.sigmoid(z_t) * c + T.tanh(z_t),
        sequences=[z],
        outputs_info=[c0],
    )
    total = T.sum(c)
    f = se.function([z, c0], [total, *se.grad(total, [z, c0])])

    def cost(z, c):
        total = 0.0
        for z_t in z:
            c = np.exp(-np.logaddexp(0.0, -z_t)) * c + np.tanh(z_t)
            total += c.sum()
        return total

    zs = np.array([[0.5, 95, -95], [-2000, -1, 0.25], [1, 2000, 120]], dtype="float32")
    start = np.array([0.5, -0.25, 2], dtype="float32")
    want = [cost(zs.astype("float64"), start), *numeric_grads(cost, zs, start)]
    assert_close(f(zs, start), want, tol=1e-4)


def test_second_derivative_through_a_loop(device):
    """The gradient of a gradient gives the Hessian times a vector."""
    x = T.matrix("x", dtype="float64")
    w = T.vector("w", dtype="float64")
    v = T.vector("v", dtype="float64")
    h, _ = se.scan(
        lambda x_t, h, w: T.tanh(w * h + x_t * T.sum(w)),
        sequences=[x],
        outputs_info=[T.zeros_like(w)],
        non_sequences=[w],
    )
    slope = se.grad(T.sum(h), w)
    f = se.function([x, w, v], se.grad(T.sum(slope * v), w))
    xs, ws, vs = draw(14, (4, 3), (3,), (3,))

    def cost(w):
        state, total = np.zeros(3), 0.0
        for x_t in xs:
            state = np.tanh(w * state + x_t * w.sum())
            total += state.sum()
        return total

    def slope_along_v(w):
        return numeric_grads(cost, w, eps=1e-4)[0] @ vs

    want = numeric_grads(slope_along_v, ws, eps=1e-4)
    assert_close([f(xs, ws, vs)], want, tol=1e-5)


def test_single_unit_gated_cell_has_a_gradient(device):
    """A state axis of length one is an ordinary axis, forwards and backwards."""
    x = T.tensor3("x", dtype="float64")
    w = T.matrix("w", dtype="float64")

    def step(x_t, h, w):
        mixed = T.dot(T.concatenate([x_t, h], axis=1), w)
        gate = T.sigmoid(mixed[:, :1])
        return gate * h + (1 - gate) * T.tanh(mixed[:, 1:])

    h0 = T.zeros((x.shape[1], 1), dtype="float64")
    h, _ = se.scan(step, sequences=[x], outputs_info=[h0], non_sequences=[w])
    f = se.function([x, w], se.grad(T.sum(h), [x, w]))

    def cost(x, w):
        state, total = np.zeros((x.shape[1], 1)), 0.0
        for x_t in x:
            mixed = np.concatenate([x_t, state], axis=1) @ w
            gate = 1 / (1 + np.exp(-mixed[:, :1]))
            state = gate * state + (1 - gate) * np.tanh(mixed[:, 1:])
            total += state.sum()
        return total

    for batch in (3, 1):
        args = draw(15, (4, batch, 2), (3, 2))
        assert_close(f(*args), numeric_grads(cost, *args))


def unrolled(step, rows, states, truncate):
    """The plain meaning of a loop whose one state has two taps. It cuts the gradient where asked."""
    outputs = []
    for at, row in enumerate(rows):
        results = step(*row, states[0], states[-1])
        if truncate and at < len(rows) - truncate:
            results = [se.disconnected_grad(result) for result in results]
        states = [*states[1:], results[0]]
        outputs.append(results)
    return [T.stack(column) for column in zip(*outputs, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "memory", [{}, {"checkpoint": 2}, {"checkpoint": 1}, {"truncate_gradient": 3}], ids=str
)
@pytest.mark.parametrize("ending", ["sequence", "n_steps", "until"])
@pytest.mark.parametrize(("backwards", "depth"), [(False, 2), (True, 9)])
def test_combinations_equal_the_unrolled_loop_to_second_order(backwards, depth, ending, memory):
    steps = 7 if ending == "sequence" else 5

    def build(x, start, w):
        def step(before, after, far, near):
            inner, _ = se.foldl(lambda row, h: T.tanh(h * row + far), w, near)
            return [T.tanh(inner @ w + before * after), (near * after).sum()]

        def counted(t, *taps):
            return (step(*taps), se.until(t == steps - 1)) if ending == "until" else step(*taps)

        looped, _ = se.scan(
            counted,
            [T.arange(7)[:: -1 if backwards else 1], {"input": x, "taps": [-1, 1]}],
            [{"initial": start, "taps": [-depth, -1]}, None],
            n_steps=steps if ending == "n_steps" else None,
            go_backwards=backwards,
            **memory,
        )
        rows = [(x[t - 1], x[t + 1]) for t in range(1, 8)][:: -1 if backwards else 1][:steps]
        plain = unrolled(step, rows, list(start), memory.get("truncate_gradient"))
        return derivatives(*looped, wrt=[x, start, w]) + derivatives(*plain, wrt=[x, start, w])

    def derivatives(h, y, wrt):
        first = se.grad((h * h).sum() + T.sin(y).sum() + h[-1].sum(), wrt, disconnected_inputs="ignore")
        if "truncate_gradient" in memory:
            return [h, y, *first]
        return [h, y, *first, *se.grad(sum((g * g).sum() for g in first), wrt)]

    results = run(build, *draw(1, (9, 2), (depth, 2), (2, 2)), declared=True)
    assert_close(results[: len(results) // 2], results[len(results) // 2 :], tol=1e-9)


def test_checkpoints_change_no_gradient(device):
    def build(x, w):
        runs = [se.scan(lambda x_t, h: T.tanh(h @ w + x_t), x, x[0], checkpoint=k)[0] for k in (None, 3, 1)]
        return [g for h in runs for g in se.grad(h[-1].sum() + (h * x).sum(), [x, w])]

    results = run(build, *draw(2, (8, 3), (3, 3)))
    assert_close(results[2:], results[:2] * 2, tol=1e-12)


@pytest.mark.parametrize(("steps", "reaches_start"), [(2, True), (3, True), (4, False)])
def test_truncation_reaches_the_initial_state_only_in_a_short_loop(steps, reaches_start):
    def build(start):
        return se.grad(se.scan(lambda h: 2 * h, None, start, None, steps, 3)[0][-1], start)

    assert run(build, 1.0) == 2**steps * reaches_start


def test_third_derivative_through_nested_loops_of_varying_length():
    def build(x, w):
        def outer(t, h):
            return se.foldl(lambda x_t, g: T.sin(g * w + x_t), x[:t], h)[0]

        return se.scan(outer, T.arange(3), w)[0]

    check_gradient(build, *draw(3, 3, ()), order=3)


def test_an_inner_loop_that_stops_early_at_different_steps():
    def build(x):
        def halve(start):
            return se.scan(lambda h: (T.sin(h) / 2, se.until(abs(h) < 0.1)), None, start, n_steps=20)[0].sum()

        return se.map(halve, x)[0]

    check_gradient(build, np.array([0.05, 0.3, 0.9]))


def test_grad_inside_a_step_can_itself_be_differentiated(device):
    def build(x, w, rate):
        return se.foldl(lambda x_t, w: w - rate * se.grad(((w - x_t) ** 2).sum() / 2, w), x, w)[0]

    x, w, rate = arrays = draw(4, (3, 2), 2, ())
    for x_t in x:
        w = w - rate * (w - x_t)
    assert_close([run(build, *arrays)], [w])
    check_gradient(build, *arrays, order=1)


def test_grad_inside_a_step_sees_how_non_sequences_are_related():
    def build(x):
        y = T.sin(x) * x[0]
        rows, _ = se.scan(lambda i, y, x: se.grad(y[i], x), T.arange(y.shape[0]), non_sequences=[y, x])
        return rows

    [x] = draw(5, 3)
    assert_close([run(build, x)], [np.diag(np.cos(x) * x[0]) + np.outer(np.sin(x), [1, 0, 0])])
    check_gradient(build, x)


def test_grad_inside_a_step_goes_through_an_earlier_loop():
    def build(x):
        y, _ = se.scan(lambda x_t, h: T.sin(h + x_t), x, 0.0)
        return se.map(lambda i: se.grad(y[i], x), T.arange(x.shape[0]))[0]

    check_gradient(build, *draw(6, 3))


def test_gradient_descent_on_a_shared_variable_inside_a_loop():
    w = se.shared(np.float64(8))
    _, updates = se.scan(lambda: {w: w - 0.25 * se.grad(w * w, w)}, n_steps=3)
    assert updates[w].eval() == 1


def test_grad_clip_acts_at_every_step():
    def build(start):
        h, _ = se.scan(lambda h: 3 * se.grad_clip(h, -5, 5), outputs_info=start, n_steps=4)
        return se.grad(h[-1] * start, start)

    assert run(build, 1.0) == 81 + 5


def test_integer_states_steer_a_gradient_but_carry_none():
    def build(x, table):
        def step(x_t, at, h):
            return [T.argmax(table[at] * h), T.tanh(h + x_t * table[at])]

        return se.scan(step, x, [np.int64(0), table[0]])[0]

    check_gradient(build, *draw(7, 4, (3, 3)))


def test_a_loop_does_not_connect_what_its_step_keeps_apart():
    a, b = T.scalar("a"), T.scalar("b")
    (first, _), _ = se.scan(lambda p, q: [p * 2, q * p], outputs_info=[a, b], n_steps=3)
    with pytest.raises(ValueError, match="does not depend on <b"):
        se.grad(first.sum(), b)


def test_float16_weights_gather_their_gradient_in_float32():
    def build(x, w):
        return se.grad(se.map(lambda x_t: x_t * w, x)[0].sum(), w)

    assert_same(run(build, np.ones(3000, "float16"), np.float16(1)), np.float16(3000))
