import dataclasses
import pickle

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.graph.walk import ancestors
from scanengine.ops.product import MatMul
from scanengine.ops.scan import Scan
from scanengine.passes.pipeline import PIPELINES, optimise
from scanengine.passes.rewrite import PassTarget
from scanengine.shapecheck.guards import with_guards
from tests.numeric import assert_close, assert_same, check_gradient, draw, inputs_like, run


def optimised(build, *arrays):
    roots = [y._value for y in build(*inputs_like(arrays, declared=True))]
    _, roots = with_guards(roots, [], "runtime", values={}, atoms={})
    return ancestors(optimise(roots, PIPELINES["fast_run"], PassTarget(8)), bodies=True)


def loops_in(build, *arrays):
    return [node.op for node in optimised(build, *arrays) if isinstance(node.op, Scan)]


def assert_batched(fn, *arrays, in_axes=0):
    """`fn` gives a list. Mapped, it equals a Python loop, and no loop over members is left."""
    axes = [in_axes] * len(arrays) if in_axes == 0 else in_axes
    count = next(len(x) for x, axis in zip(arrays, axes, strict=True) if axis == 0)
    one = se.jit(fn, device="reference")
    rows = [
        one(*(x if axis is None else x[at] for x, axis in zip(arrays, axes, strict=True)))
        for at in range(count)
    ]
    assert_close(
        run(se.vmap(fn, in_axes), *arrays), [np.stack(each) for each in zip(*rows, strict=True)], 1e-10
    )
    assert not any(loop.is_batch for loop in loops_in(se.vmap(fn, in_axes), *arrays))


def rnn(w, xs):
    return se.recur(lambda h, x: (T.tanh(h @ w + x), None), xs[0], xs)[0].sum()


def halvings(x, rate):
    return se.scan(lambda h: (h * rate, se.until(h * rate < 1)), outputs_info=x, n_steps=50)[0]


def test_axes_nests_and_keywords():
    x, y = draw(0, (2, 3), (3, 4))

    def fn(pair, scale, *, shift):
        return {"product": pair["a"][:, None] * pair["b"] * scale + shift, "scale": scale}

    mapped = se.vmap(fn, ({"a": 1, "b": 0}, None), {"product": -1, "scale": None})
    got = se.jit(lambda x, y: mapped({"a": x, "b": y}, 2.0, shift=y[:, 0]), device="reference")(x, y)
    assert_same([got["product"], got["scale"]], [2 * np.einsum("an,nb->abn", x, y) + y[:, 0], np.float32(2)])


def test_vmap_inside_vmap_and_inside_a_step(device):
    def build(x, y):
        distances = se.vmap(se.vmap(lambda a, b: ((a - b) ** 2).sum(), (None, 0)), (0, None))
        return [distances(x, y), se.map(lambda row: se.vmap(T.dot, (0, None))(y, row), x)[0]]

    x, y = draw(1, (3, 2), (4, 2))
    assert_close(run(build, x, y), [((x[:, None] - y) ** 2).sum(-1), x @ y.T])


@pytest.mark.parametrize("count", [0, 1])
def test_no_members_or_one(count, device):
    w, xs = draw(2, (2, 2), (count, 3, 2))
    got = run(lambda w, xs: list(se.value_and_grad(lambda w: se.vmap(rnn, (None, 0))(w, xs).sum())(w)), w, xs)
    assert_close(got, run(lambda w, x: list(se.value_and_grad(rnn)(w, x)), w, xs[0]) if count else [0, 0 * w])


def test_training_is_one_loop_each_way_with_no_weights_for_each_member():
    def build(w, xs):
        return se.value_and_grad(lambda w: se.vmap(rnn, (None, 0))(w, xs).sum())(w)

    nodes = optimised(build, *draw(3, (32, 32), (20, 7, 32)))
    assert [node.op.length for node in nodes if isinstance(node.op, Scan)] == [7, 7]
    assert {x.ndim for node in nodes if isinstance(node.op, MatMul) for x in node.inputs} == {2}
    assert (20, 32, 32) not in {x.shape for node in nodes for x in node.outputs}


def test_each_member_stops_at_its_own_step(device):
    def fn(x, rate):
        hs = halvings(x, rate)
        cost = hs[-1] + (hs * hs).mean() + hs[1:].sum() + hs.max() + T.concatenate([hs, x[None]])[-2]
        return [hs.shape[0], cost, *se.grad(cost, [x, rate])]

    assert_batched(fn, np.array([1.5, 40, 7]), np.array(0.5), in_axes=(0, None))


def test_the_gradient_of_members_that_stop_apart():
    def build(x, rate):
        return se.vmap(lambda x: T.sin(halvings(x, rate)).sum())(x)

    check_gradient(build, np.array([1.5, 40, 7]), np.array(0.45))


def test_each_member_has_its_own_length(device):
    def fn(xs, length, w):
        cost = rnn(w, xs[:length]) + xs[length - 1 : length + 1].sum()
        return [cost, *se.grad(cost, [xs, w])]

    xs, w = draw(4, (3, 5, 2), (2, 2))
    assert_batched(fn, xs, np.array([5, 1, 3]), w, in_axes=(0, 0, None))


def test_a_branch_that_a_member_does_not_take_adds_no_fault_nan_or_gradient(device):
    def build(x, at, w, table):
        def member(x, at):
            return se.ifelse(x > 0, T.log(x * w) + table[at], x * w)

        y = se.vmap(member)(x, at)
        return [y, *se.grad(y.sum(), [x, w, table])]

    got = run(build, np.array([2.0, 0, -1]), np.array([1, 99, -99]), np.array(3.0), np.array([5.0, 7]))
    assert_close(got, [[np.log(6) + 7, 0, -3], [0.5, 3, 3], 1 / 3 - 1, [0, 1]])


def test_a_step_after_a_member_has_stopped_adds_no_fault_or_nan(device):
    def walk(start, table):
        def body(state):
            at, total = state
            return at + 1, total + T.sqrt(table[at] - at)

        return se.while_loop(lambda state: state[0] < 3, body, (start, table[0] * 0))[1]

    def build(starts, table):
        y = se.vmap(walk, (0, None))(starts, table)
        return [y, se.grad(y.sum(), table)]

    assert_close(run(build, np.array([0, 2, 3]), np.array([1.0, 2, 3])), [[3, 1, 0], [0.5, 0.5, 1]])


def test_a_loop_in_an_untaken_branch_does_not_keep_the_others_waiting(device):
    def fn(x):
        return [se.ifelse(x > 0, se.while_loop(lambda h: h < 9, lambda h: h * 2, x), x)]

    assert_batched(fn, np.array([1.0, -1, 0, 5]))


def test_each_member_draws_for_itself(device):
    stream = se.RandomStream(0)
    draws = se.vmap(
        lambda: se.recur(lambda _, x: (None, stream.uniform()), None, length=4)[1], axis_size=50
    )()
    counts = se.vmap(lambda p: stream.binomial(1000, p))(T.constant([0.001, 0.5, 0.5, 0.5]))
    draws, counts = se.function([], [draws, counts])()
    assert len(np.unique(draws)) == 200
    assert counts[0] < 10 and len(set(counts)) > 2 and np.ptp(counts[1:]) < 150


@pytest.mark.parametrize(("dtype", "phase"), [("int64", "preflight"), ("float64", "runtime")])
def test_a_fault_keeps_its_phase_line_and_step_and_names_the_member(dtype, phase, device):
    def total(positions, table):
        return se.recur(lambda s, at: (s + table[at.astype("int64")], None), table[0], positions)[0]

    with pytest.raises(se.ShapeError, match=r"member 2 of 3 in the vmap at .*, step 1 of 2 in") as caught:
        se.jit(se.vmap(total, (0, None)))(np.array([[0, 1], [1, 2], [2, 7]], dtype), np.ones(3))
    error = caught.value
    assert (error.code, error.phase, error.step, error.members) == ("S004", phase, 1, (2,))
    assert "table[at" in error.origin[-1].line and "index 7" in str(error)


@pytest.mark.parametrize("take", [lambda row, at: row[at], lambda row, k: T.top_k(row, k).values.sum()])
def test_a_fault_outside_any_step_names_the_member(take, device):
    with pytest.raises(se.ShapeError, match="member 1 of 3 in the vmap") as caught:
        se.jit(se.vmap(take))(np.ones((3, 5)), np.array([1, 9, 3]))
    assert (caught.value.phase, caught.value.step, caught.value.members) == ("preflight", None, (1,))


def test_what_has_no_batched_form_stays_a_loop():
    def build(x, sizes):
        return [se.vmap(lambda x, n: T.linalg.slogdet(x[:n, :n])[1])(x, sizes)]

    x, sizes = np.stack([2 * np.eye(3)] * 2), np.array([1, 3])
    assert_close(run(build, x, sizes), [np.log(2) * sizes])


def test_it_pickles_as_a_function_and_as_a_graph():
    w, xs = draw(5, (2, 2), (3, 4, 2))
    f = se.jit(se.vmap(se.grad(rnn), (None, 0)), device="reference")
    inputs = inputs_like([w, xs])
    for each in (f, se.function(inputs, f(*inputs))):
        assert_same(pickle.loads(pickle.dumps(each))(w, xs), f(w, xs))


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda x: se.vmap(T.add)(x, x[:2]), se.ShapeError, "unequal length in vmap: 3 members and 2"),
        (lambda x: se.vmap(lambda a: halvings(a, 0.5))(x), se.ShapeError, "history whose length differs"),
        (lambda x: se.vmap(lambda a: T.zeros(a.astype("int64")))(x).eval(), se.ShapeError, "between members"),
        (lambda x: se.vmap(T.sin, 1)(x), se.ShapeError, "vmap of `.*` along axis 1"),
        (lambda x: se.vmap(T.sin, 0, 2)(x), se.ShapeError, "out_axes of vmap along axis 2"),
        (lambda x: se.vmap(T.sin, 0, None)(x), ValueError, "differs between members"),
        (lambda x: se.vmap(T.sin, (0, 0))(x), ValueError, r"in_axes is \(0, 0\)"),
        (lambda x: se.vmap(T.sin, None)(x), ValueError, "an argument to map"),
        (lambda x: se.vmap(T.sin, "0"), TypeError, "in_axes must be"),
        (lambda x: se.vmap(T.sin)([1.0, 2.0]), se.ShapeError, "np.asarray"),
        (lambda x: se.vmap(x), TypeError, "takes a function"),
    ],
)
def test_misuse(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse(T.constant([1.0, 2, 3]))


@dataclasses.dataclass(frozen=True)
class Moments:
    total: float
    count: int
    unit: str = dataclasses.field(default="m", metadata={"static": True})


def test_dataclasses_are_nests_and_a_list_may_stand_for_a_tuple():
    def mean(start, xs):
        def step(state, x):
            return [Moments(state[0].total + x, state[0].count + 1, state[0].unit)], None

        return se.recur(step, (start,), xs)[0][0]

    got = se.jit(se.vmap(mean, (Moments(0, None, "s"), 0)))(Moments(np.ones(2), 0, "s"), np.ones((2, 3)))
    assert (type(got), got.total.tolist(), got.count.tolist(), got.unit) == (Moments, [4, 4], [3, 3], "s")


@pytest.mark.parametrize("fn", [lambda x: x.sum(), lambda x: se.recur(lambda s, row: (s, None), 0, x)])
def test_a_list_where_an_array_was_meant_suggests_asarray(fn):
    with pytest.raises((AttributeError, se.ShapeError), match=r"np\.asarray"):
        se.jit(fn)([1.0, 2.0])
