"""Work that only an untaken branch or a loop of no steps needs is not run, checked or differentiated."""

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_same
from tests.work import work_of


def total_of(step, x, **options):
    return se.recur(lambda h, x_t: (step(h, x_t), None), T.zeros((), "float64"), x, **options)[0]


def test_an_invariant_of_a_branch_never_taken_adds_no_nan_to_the_gradient(device):
    x, s = T.dvector("x"), T.dscalar("s")
    hs, _ = se.scan(lambda x_t, h: h + se.ifelse(s > 0, x_t * T.sqrt(s), x_t * s), [x], [0.0])
    f = se.function([x, s], se.grad(hs[-1], s))
    assert f([1.0, 2.0], -1.0) == 3.0
    assert f([1.0, 2.0], 4.0) == 0.75


STEPS = {
    "on the row": lambda h, x_t, s: se.ifelse(x_t > 5, h + x_t * T.sqrt(s), h + x_t * s),
    "on the state": lambda h, x_t, s: se.ifelse(h + x_t > 5, h + x_t * T.sqrt(s), h + x_t * s),
    "on both": lambda h, x_t, s: h + x_t * se.ifelse(s < 9, se.ifelse(x_t > 5, T.sqrt(s), s), s),
    "in an inner loop": lambda h, x_t, s: (
        h + total_of(lambda g, e: g + e * se.ifelse(e > 5, T.sqrt(s), s), T.stack([x_t]))
    ),
    "round an inner loop": lambda h, x_t, s: (
        h + se.ifelse(x_t > 5, total_of(lambda g, e: g + e * T.sqrt(s), T.stack([x_t])), x_t * s)
    ),
}


@pytest.mark.parametrize("checkpoint", [None, 2])
@pytest.mark.parametrize("where", STEPS)
def test_nor_does_it_if_the_condition_changes_from_step_to_step(where, checkpoint, device):
    x, s = T.dvector("x"), T.dscalar("s")
    slope = se.grad(total_of(lambda h, x_t: STEPS[where](h, x_t, s), x, checkpoint=checkpoint), s)
    f = se.function([x, s], [slope, se.grad(slope, s, disconnected_inputs="ignore")])
    assert_same(f([1.0, 2.0, 1.0], -1.0), [4.0, 0.0])
    assert_same(f([0.5, 0.25, 8.0], 4.0), [0.75 + 2, -0.25])


@pytest.mark.parametrize("options", [{}, {"checkpoint": 2}], ids=str)
def test_a_loop_of_no_steps_adds_no_nan_to_the_gradient(options, device):
    x, s = T.dvector("x"), T.dscalar("s")
    total = total_of(lambda h, x_t: h + x_t * T.log(s), x, **options)
    f = se.function([x, s], se.grad(total + 3 * s, s))
    assert f(np.zeros(0), 0.0) == 3.0
    assert f([1.0], 0.5) == 5.0


def test_nor_does_an_inner_loop_whose_length_is_zero_at_some_steps(device):
    x = T.dvector("x")

    def step(t, x_t, h):
        return h + total_of(lambda g, e: g + T.log(x_t), T.ones(t, "float64"))

    total, _ = se.reduce(step, [T.arange(x.shape[0]), x], [T.zeros((), "float64")])
    assert_same(se.function([x], se.grad(total, x))([0.0, 2.0, 4.0]), [0, 0.5, 0.5])


def test_what_two_branches_share_is_differentiated_if_either_is_taken(device):
    s, a, b = T.dscalar("s"), T.scalar("a", "bool"), T.scalar("b", "bool")
    root = T.sqrt(s)
    y = se.ifelse(a, root, s) + se.ifelse(b, 2 * root, s)
    f = se.function([s, a, b], [se.grad(y, s), se.jacobian(y, s), se.pushforward(y, s, T.ones_like(s))])
    assert_same(f(-1.0, False, False), [2.0] * 3)
    assert_same(f(4.0, False, True), [1.5] * 3)
    assert_same(f(4.0, True, True), [0.75] * 3)


@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize("differentiated", [False, True])
def test_check_finite_ignores_a_branch_that_no_step_takes(varies, differentiated, device):
    x, s = T.dvector("x"), T.dscalar("s")
    hs, _ = se.scan(
        lambda x_t, h: se.ifelse(x_t > 5 if varies else s < 0, h + x_t * T.sqrt(s - 1), h + x_t), [x], [0.0]
    )
    with se.config.change(check_finite=True):
        f = se.function([x, s], [hs[-1], *[se.grad(hs[-1], s)] * differentiated])
    assert f([1.0, 2.0], 0.0)[0] == 3.0
    with pytest.raises(FloatingPointError):
        f([1.0, 6.0], -1.0)


def test_check_finite_ignores_a_loop_of_no_steps(device):
    x, s = T.dvector("x"), T.dscalar("s")
    with se.config.change(check_finite=True):
        f = se.function([x, s], total_of(lambda h, x_t: h + x_t * T.log(s), x))
    assert f(np.zeros(0), 0.0) == 0
    with pytest.raises(FloatingPointError):
        f([1.0], 0.0)


@pytest.mark.parametrize("differentiated", [False, True])
def test_invariant_work_of_a_branch_that_no_step_takes_is_not_run(differentiated, device):
    x, m, wanted = T.dvector("x"), T.dmatrix("m"), T.scalar("wanted", "bool")
    hs, _ = se.scan(lambda x_t, h: se.ifelse(wanted, h + x_t * (m @ m.T).max(), h + x_t), [x], [0.0])
    f = se.function([x, m, wanted], [hs[-1], *[se.grad(hs[-1], m)] * differentiated])
    assert f([1.0, 2.0], np.ones((1000, 8)), False)[0] == 3
    assert f.stats.peak_bytes < (300_000 if differentiated else 100_000)
    assert f([1.0, 2.0], np.ones((1000, 8)), True)[0] == 24


@pytest.mark.parametrize("side", [True, False])
def test_nor_is_it_if_the_rows_decide(side, compiled_device):
    x, m = T.dvector("x"), T.dmatrix("m")

    def step(h, x_t):
        costly, cheap = h + x_t * (m @ m.T).max(), h + x_t
        return se.ifelse(x_t > 5, costly, cheap) if side else se.ifelse(x_t <= 5, cheap, costly)

    total = total_of(step, x)
    f = se.function([x, m], [total, se.grad(total, m)])
    assert f([1.0, 2.0], np.ones((1000, 8)))[0] == 3
    assert f.stats.peak_bytes < 300_000
    assert f([1.0, 6.0], np.ones((1000, 8)))[0] == 49


def test_invariant_work_of_a_loop_of_no_steps_is_not_run(device):
    x, m = T.dvector("x"), T.dmatrix("m")
    f = se.function([x, m], total_of(lambda h, x_t: h + x_t * (m @ m.T).max(), x))
    assert f(np.zeros(0), np.ones((1000, 8))) == 0
    assert f.stats.peak_bytes < 100_000


@pytest.mark.parametrize("size", [3, 40])
def test_weights_that_only_an_untaken_branch_computes_are_never_read(size, device):
    x, w, wanted = T.dtensor3("x"), T.dmatrix("w"), T.scalar("wanted", "bool")
    hs, _ = se.scan(lambda x_t, h: se.ifelse(wanted, h @ T.exp(w) + T.sin(w[0]), h) + x_t, [x], [x.sum(0)])
    f, data, weights = se.function([x, w, wanted], hs), np.ones((1, 2, size)), np.zeros((size, size))
    assert_same(f(data, weights, False), 2 * data)
    assert_same(f(data[:0], weights, True), data[:0])
    assert_same(f(data, weights, True), (size + 1) * data)


def chain_of_branches(count, weights=None):
    x, case = T.dvector("x"), T.lscalar("case")
    y = x
    for each in range(count):
        y = se.ifelse(case == each, T.tanh(x * (weights[each] if weights else each + 1)), y)
    return se.function([x, case], se.grad(y.sum(), weights or x))


def test_the_gradient_of_a_chain_of_branches_does_linear_work(device):
    f, a = chain_of_branches(30), np.float64([0.1, 0.2])
    np.testing.assert_allclose(f(a, 0), 1 - np.tanh(a) ** 2)
    assert f.stats.launches < 6 * 30
    np.testing.assert_allclose(f(a, 6), 7 * (1 - np.tanh(7 * a) ** 2))
    np.testing.assert_allclose(f(a, 30), 1)


@pytest.mark.parametrize("own_weights", [False, True])
def test_a_chain_of_branches_compiles_to_a_program_of_linear_length(own_weights):
    def length(count):
        f = chain_of_branches(count, [se.shared(np.float64(1)) for _ in range(count * own_weights)])
        return len(f.explain(np.ones(2), 0).splitlines()), work_of(f, np.ones(2), 0)

    assert all(long < 4.5 * short for short, long in zip(length(10), length(40), strict=True))
