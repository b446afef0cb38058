"""Updates among the results of a jit function."""

import copy
import dataclasses
import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import scanengine as se
import scanengine.tensor as T
from scanengine import nn
from tests.numeric import breadth_device  # noqa: F401

X = np.linspace(-1, 2, 6, dtype="float32").reshape(2, 3)


def step_of(model):
    def step(x):
        loss = (model(x) ** 2).mean()
        return loss, nn.optim.adam(loss, model.parameters(), 0.1)

    return step


def losses_by_function(model, count):
    loss, updates = step_of(copy.deepcopy(model))(T.constant(X))
    train = se.function([], loss, updates=updates)
    return [train() for _ in range(count)]


def test_jit_does_not_drop_an_optimisers_updates_in_silence(device):
    model = nn.Linear(3, 1)
    step, before, x = step_of(model), model.weight.get_value(), np.ones((2, 3), "float32")
    with pytest.warns(match="apply_updates"):
        se.jit(step)(x)
    se.jit(step, apply_updates=True)(x)
    assert_allclose(abs(model.weight.get_value() - before), 0.1, rtol=1e-3)


def test_updates_are_found_inside_a_dataclass():
    result = dataclasses.make_dataclass("Result", ["seen", "updates"])
    count = se.shared(0)

    def step(count):
        return result(count + 0, {count: count + 1})

    with pytest.warns(match="apply_updates"):
        se.jit(lambda: step(count))()
    counting = se.jit(lambda: se.jit(step)(count), apply_updates=True)
    assert [counting(), counting()] == [result(0, None), result(1, None)]


def test_an_optimiser_keeps_its_state_from_trace_to_trace(device):
    model = nn.Sequential(nn.Linear(3, 1), nn.Dropout(0.0))
    want, train, got = losses_by_function(model, 5), se.jit(step_of(model), apply_updates=True), []
    for x, mode in [(X, True), (X, True), (X[None], True), (X, False), (X, True)]:
        model.train(mode)
        got.append(train(x)[0])
    assert_allclose(got, want, rtol=1e-4)


def test_calls_inside_another_trace_take_effect_in_order(device):
    model = nn.Linear(3, 1)
    want, train = losses_by_function(model, 5), se.jit(step_of(model), apply_updates=True)
    twice = se.jit(lambda x: [train(x)[0], train(x)[0]])
    assert_allclose([*twice(X), train(X)[0], *twice(X)], want, rtol=1e-4)


def test_updates_are_found_anywhere_in_the_results():
    a, b = se.shared(0), se.shared(10)

    def fn():
        return {"old": a, "rest": [{a: a + b}, ({b: a}, 7)]}

    with pytest.warns(match="apply_updates"):
        se.jit(fn)()
    assert se.jit(fn, apply_updates=True)() == {"old": 0, "rest": [None, (None, 7)]}
    assert (a.get_value(), b.get_value()) == (10, 0)


def test_the_updates_of_a_scan_apply_and_an_empty_mapping_does_not_warn():
    count = se.shared(0)
    se.jit(lambda n: se.scan(lambda: {count: count + 2}, n_steps=n)[1], apply_updates=True)(3)
    assert count.get_value() == 6
    with warnings.catch_warnings(action="error"):
        se.jit(lambda x: se.map(T.exp, x))(X)


def test_the_outer_function_may_apply_what_an_inner_one_returns():
    w = se.shared(3.0)
    descend = se.jit(lambda p: nn.optim.sgd(p * p, [p], 0.25))
    se.jit(lambda: descend(w), apply_updates=True)()
    assert w.get_value() == 1.5


def test_updates_that_cannot_take_effect_are_handed_back_with_a_warning():
    total, x = se.shared(0.0), T.fscalar("x")
    add = se.jit(lambda x: {total: total + x}, apply_updates=True)
    with pytest.warns(match="stay among the results"):
        se.function([x], updates=add(x))(2)
    with pytest.warns(match="stay among the results"):
        se.jit(lambda xs: se.scan(lambda x: add(x), [xs])[1], apply_updates=True)(np.float32([1, 4]))
    assert total.get_value() == 7


def test_a_call_that_fails_or_is_only_checked_updates_nothing():
    count = se.shared(0)
    f = se.jit(lambda x, at: (x[at], {count: count + 1}), apply_updates=True)
    f.check(X, 0)
    with pytest.raises(IndexError):
        f(X, 5)
    assert count.get_value() == 0


class Counter(nn.Module):
    def __init__(self):
        self.count = se.shared(0)

    def forward(self):
        return self.count, {self.count: self.count + 1}


def test_a_pickle_keeps_the_option():
    f = pickle.loads(pickle.dumps(se.jit(Counter(), apply_updates=True)))
    assert [f()[0], f()[0]] == [0, 1]


def test_misuse():
    w = se.shared(0)
    with pytest.raises(ValueError, match="updated twice"):
        se.jit(lambda: ({w: 1}, {w: 2}), apply_updates=True)()
    with pytest.raises(TypeError, match=r"dict\(pairs\)"):
        se.jit(lambda: [(w, w + 1)], apply_updates=True)()
