"""Slips and habits from other libraries get a message in the user's terms."""

import re

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T


def message_of(kind, call, *args):
    with pytest.raises(kind) as caught:
        call(*args)
    return str(caught.value)


def test_a_state_that_grows_is_told_by_its_axis():
    def decode(cache, xs):
        return se.recur(lambda past, x: (T.concatenate([past, past[:, :1]], 1), None), cache, xs)

    def extend(cache, xs):
        return se.recur(lambda past, x: (T.pad(past, [(0, 0), (0, 1), (0, 0)]), None), cache, xs)

    arrays = np.ones((2, 3, 4)), np.ones(5)
    assert "has shape (2, 3, 4), but the step returns (2, 4, 4)" in message_of(
        se.ShapeError, se.jit(decode), *arrays
    )
    assert message_of(se.ShapeError, se.jit(extend), *arrays).splitlines()[0] == (
        "[S007] state `cache` has shape (cache.shape[0], cache.shape[1], cache.shape[2]), but the step "
        "returns (cache.shape[0], cache.shape[1] + 1, cache.shape[2]) for it: axis 1 grows by 1"
    )


def test_a_size_is_spelt_by_its_axis_of_the_argument_and_not_of_a_row():
    def decode(xs):
        empty = T.zeros((xs.shape[1], 0), xs.dtype)
        return se.recur(lambda past, x: (T.concatenate([past, x[:, None]], 1), None), empty, xs)

    message = message_of(se.ShapeError, se.jit(decode), np.ones((5, 3)))
    assert "has shape (xs.shape[1], 0), but the step returns (xs.shape[1], 1)" in message


def test_sizes_that_clash_before_they_are_known_are_spelt_as_in_the_source():
    x = T.matrix("x")
    message = message_of(se.ShapeError, lambda: T.stack([x, T.pad(x, [(0, 2), (0, 0)])]))
    assert "cannot stack (x.shape[0], ?) and (x.shape[0] + 2, ?)" in message


@pytest.mark.parametrize(
    ("dtype", "operand"), [("bool", "int64"), ("int32", "int32"), ("float64", "float64")]
)
def test_a_state_that_is_widened_names_the_line_that_promoted_it(dtype, operand):
    def step(total, row):
        r, done = row
        kept = r * (1 - done)
        return 0.9 * total + T.tanh(kept), None

    f = se.jit(lambda rs, dones: se.recur(step, T.zeros_like(rs[0]), (rs, dones)))
    message = message_of(TypeError, f, np.ones(3, "float32"), np.zeros(3, dtype))
    assert "is float32, but its new value is float64" in message
    line = step.__code__.co_firstlineno + 2
    assert re.search(
        rf"`r \* \(1 - done\)` at \S*test_habits.py:{line} promotes float32 and {operand} to float64", message
    )


@pytest.mark.parametrize("dtype", ["bool", "float64"])
@pytest.mark.parametrize("mapped", [False, True])
def test_a_promotion_before_the_loop_is_named_through_the_sequence(dtype, mapped):
    def kept(r, done):
        return r * (1 - done)

    def returns(rs, dones):
        deltas = se.map(kept, [rs, dones])[0] if mapped else kept(rs, dones)
        return se.scan(lambda delta, total: delta + 0.9 * total, [deltas], [T.zeros(())])[0]

    notes = message_of(TypeError, se.jit(returns), np.ones(3, "float32"), np.zeros(3, dtype)).splitlines()[1:]
    assert re.match(
        rf"note: `r \* \(1 - done\)` at \S+:{kept.__code__.co_firstlineno + 1} promotes", notes[0]
    )


def test_a_numpy_constant_that_widens_a_state_is_among_the_dtypes():
    message = message_of(TypeError, se.scan, lambda x, h: h + x * np.sqrt(2), [T.fvector()], [T.zeros(())])
    assert re.search(r"`x \* np.sqrt\(2\)` at \S+ promotes float32 and float64 to float64", message)


def test_an_update_that_is_widened_names_what_promoted_it():
    count, x = se.shared(np.int32(0), "count"), T.vector("x")
    message = message_of(TypeError, lambda: se.function([x], updates={count: count + (x > 0).sum()}))
    assert re.search(r"`count \+ \(x > 0\).sum\(\)` at \S+ promotes int32 and int64 to int64", message)


@pytest.mark.parametrize(
    ("use", "given"),
    [(bool, True), (lambda n: n > 0 and 1, 3), (lambda n: n == 1 or 1, 3), (range, 3), (float, 0.5)],
)
def test_a_python_use_of_a_jit_argument_suggests_static(use, given):
    def f(x, training):
        return x * bool(use(training))

    assert "`static='training'`" in message_of(TypeError, se.jit(f), np.ones(2), given)
    assert se.jit(f, static="training")(np.ones(2), given).tolist() == [1, 1]


def test_a_condition_on_data_does_not_suggest_static():
    assert "static" not in message_of(TypeError, se.jit(lambda x: x if x.sum() > 0 else -x), np.ones(2))


HABITS = [
    (lambda x: x.unsqueeze(0), AttributeError, "T.expand_dims(x, axis)"),
    (lambda x: x.detach(), AttributeError, "se.disconnected_grad(x)"),
    (lambda x: x[0].view(-1), AttributeError, "x.reshape("),
    (lambda x: (x == x).float(), AttributeError, "x.astype('float32')"),
    (lambda x: se.shared(0.0).clamp_(0, 1), AttributeError, "T.clip("),
    (lambda x: x.softmax(-1), AttributeError, "T.softmax(x, ...)"),
    (lambda x: T.cat([x, x]), AttributeError, "T.concatenate("),
    (lambda x: x.max(1).indices, AttributeError, "x.argmax(axis)"),
    (lambda x: x.flatten(start_dim=1), TypeError, "no `start_dim=`: write `x.reshape("),
    (lambda x: x.size(0), TypeError, "x.shape[axis]"),
    (lambda x: x.sum(dim=1), TypeError, "sum takes no `dim=`: write `axis=`"),
    (lambda x: T.softmax(x, dim=1), TypeError, "`axis=`"),
    (lambda x: T.stack([x, x], dim=1), TypeError, "`axis=`"),
    (lambda x: x.mean(1, keepdim=True), TypeError, "`keepdims=`"),
    (lambda x: x.var(unbiased=False), TypeError, "`ddof=`"),
    (lambda x: T.zeros(3, device="cuda"), TypeError, "`device=` of `se.function`"),
    (lambda x: T.zeros(x.shape[0], 3), TypeError, "T.zeros((2, 3))"),
    (lambda x: x.transpose(0, 1), se.ShapeError, "x.swapaxes(a, b)"),
    (lambda x: np.array([[x.sum(), 1]]), TypeError, "T.as_tensor([[x, 1]])"),
    (lambda x: np.array([[x.sum(), 1]], dtype="float32"), TypeError, "T.as_tensor([[x, 1]])"),
]


@pytest.mark.parametrize(("habit", "kind", "spelling"), HABITS, ids=[each[2] for each in HABITS])
def test_a_habit_is_answered_with_our_spelling(habit, kind, spelling):
    assert spelling in message_of(kind, habit, T.tensor3("x"))


def doubled(x):
    return se.map(lambda x_t: 2 * x_t, [x])


SLIPS = {
    "output": lambda x: se.function([x], doubled(x)[-1]),
    "among outputs": lambda x: se.function([x], {"x": x, "last": doubled(x)[-1]}),
    "result of jit": lambda x: se.jit(lambda x: doubled(x)[-1])(np.ones(2)),
    "the pair": lambda x: se.function([x], doubled(x)),
    "sequence": lambda x: doubled(doubled(x)[-1]),
    "argument": lambda x: T.tanh(doubled(x)[-1]),
    "right operand": lambda x: x + doubled(x)[-1],
    "left operand": lambda x: doubled(x)[-1] + x,
    "with a number": lambda x: doubled(x)[-1] ** 2,
    "method": lambda x: doubled(x)[-1].sum(),
    "indexed": lambda x: doubled(x)[-1][0],
}


@pytest.mark.parametrize("slip", SLIPS.values(), ids=SLIPS)
def test_the_last_of_what_scan_returns_is_said_to_be_the_updates(slip):
    assert "this is the updates" in message_of((TypeError, AttributeError, KeyError), slip, T.vector("x"))


def test_updates_that_are_not_empty_still_serve_as_a_dict_of_outputs():
    count = se.shared(0)
    with pytest.warns(RuntimeWarning, match="this is the updates"):
        f = se.function([], se.scan(lambda: {count: count + 1}, n_steps=3)[-1])
    assert f() == {count: 3}


def test_a_jit_function_may_return_the_pair_of_scan():
    outputs, updates = se.jit(doubled)(np.ones(2))
    assert (outputs.tolist(), updates) == ([2, 2], {})
