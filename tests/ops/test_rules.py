"""Each op has every rule, and its rules agree with one another."""

import functools
import itertools
import pickle

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.graph.node import Node, Op, Value
from scanengine.ops import linalg, order
from scanengine.ops.allreduce import all_sum
from scanengine.ops.annotations import Annotation
from scanengine.ops.catalogue import all_ops
from scanengine.ops.control import Cond, Guard
from scanengine.ops.elementwise import elementwise
from scanengine.ops.gather import gather, scatter
from scanengine.ops.leaves import Constant, FromSize, Input, Iota, Lanes, Parameter, Undefined, constant
from scanengine.ops.movement import Assume, broadcast, reshape, spread, transpose
from scanengine.ops.product import matmul
from scanengine.ops.reduce import cumsum_along, reduce
from scanengine.ops.scan import Scan
from scanengine.ops.slices import Span, concatenate, set_slice, take_slice
from tests.numeric import assert_close

LEAVES = {Constant, FromSize, Input, Iota, Lanes, Parameter, Undefined}
CONTROL = {Cond, Guard, Scan}
"""Their rules are those of the transformations, which the property tests compare with plain loops."""
WINDOW = (Span(0, 2), Span(2, 2, -2))
MEMBERS = 3


def floats(*shape):
    return lambda rng: rng.uniform(0.5, 1.5, shape)


def ascending(*shape):
    return lambda rng: np.sort(floats(*shape)(rng))


def positions(*shape):
    return lambda rng: rng.integers(-2, 2, shape)


def definite(rng):
    return 3 * np.eye(3) + rng.uniform(-1, 1, (2, 3, 3))


def solve(a, b, **options):
    return linalg.solve(a, b, linalg.lu(a), **options)


SAMPLES = {
    "all sum": (all_sum, floats(4)),
    "argsort": (order.argsort, floats(2, 4)),
    "assume": (lambda x: Node(Assume(), [x], x.shape).outputs[0], floats(2, 3)),
    "broadcast": (lambda x: broadcast(x, (2, 4, 3)), floats(2, 1, 3)),
    "cholesky": (linalg.cholesky, definite),
    "concat": (lambda *xs: concatenate(xs, 1), floats(2, 3), floats(2, 1)),
    "cumsum": (lambda x: cumsum_along(x, 1), floats(2, 3)),
    "gather": (lambda x, *at: gather(x, 1, at), floats(2, 3, 4, 2), positions(5), positions(5)),
    "gather a row": (lambda x, at: gather(x, 0, [at]), floats(3, 2), positions()),
    "log abs det": (lambda a: linalg.log_abs_det(a, linalg.lu(a)), definite),
    "lu": (linalg.lu, definite),
    "matmul": (matmul, floats(2, 3), floats(3, 4)),
    "matmul of stacks": (matmul, floats(2, 2, 3), floats(2, 3, 4)),
    "power": (lambda *xs: elementwise("power", *xs), floats(2, 1), floats(2, 3)),
    "reshape": (lambda x: reshape(x, (2, 6)), floats(2, 3, 2)),
    "scatter": (lambda x, y, at: scatter(x, 1, [at], y), floats(2, 3, 2), floats(2, 5, 2), positions(5)),
    "scatter add": (
        lambda x, y, at: scatter(x, 0, [at], y, adds=True),
        floats(3, 2),
        floats(4, 2),
        positions(4),
    ),
    "searchsorted": (functools.partial(order.searchsorted, counts_equal=True), ascending(2, 4), floats(2, 3)),
    "searchsorted a line": (
        functools.partial(order.searchsorted, counts_equal=False),
        ascending(4),
        floats(3),
    ),
    "set slice": (lambda x, y: set_slice(x, WINDOW, y), floats(2, 3), floats(2, 2)),
    "slice": (lambda x: take_slice(x, WINDOW), floats(2, 3)),
    "solve": (solve, definite, floats(2, 3, 2)),
    "solve transposed": (lambda a, b: solve(a, b, transposed=True), definite, floats(2, 3, 2)),
    "top k": (lambda x: order.top_k(x, 2), floats(2, 4)),
    "triangular": (linalg.solve_triangular, definite, floats(2, 3, 2)),
    "triangular transposed": (
        lambda a, b: linalg.solve_triangular(a, b, transposed=True),
        definite,
        floats(2, 3, 1),
    ),
    "transpose": (lambda x: transpose(x, (2, 0, 1)), floats(2, 3, 4)),
    **{
        kind: (lambda x, kind=kind: reduce(kind, x, [1]), floats(2, 3))
        for kind in ("sum", "prod", "max", "min")
    },
}
each_sample = pytest.mark.parametrize("name", SAMPLES)


def sample(name, seed=0):
    build, *draws = SAMPLES[name]
    rng = np.random.default_rng(seed)
    given = [constant(draw(rng)) for draw in draws]
    return build(*given), given


def computed(values, device="reference"):
    return se.function([], [T.TensorVariable(x) for x in values], device=device)()


@pytest.mark.parametrize("kind", sorted(set(all_ops()) - LEAVES - CONTROL, key=str), ids=lambda x: x.__name__)
def test_no_op_lacks_a_rule_or_a_sample(kind):
    def has(rule):
        return getattr(kind, rule) is not getattr(Op, rule)

    assert [rule for rule in ("infer", "evaluate", "jvp", "batch", "source_axes") if not has(rule)] == []
    assert has("vjp") or has("joint_vjp")
    assert issubclass(kind, Annotation) or any(type(sample(name)[0].op) is kind for name in SAMPLES)


def test_every_op_has_a_lowering(compiled_device):
    results = [x for name in SAMPLES for x in sample(name)[0].node.outputs]
    assert_close(computed(results, compiled_device), computed(results), 1e-12)


@each_sample
def test_an_op_is_the_same_after_pickling(name):
    result, _ = sample(name)
    again = pickle.loads(pickle.dumps(T.TensorVariable(result)))._value
    assert (again.op, again.node.sizes, again.type) == (result.op, result.node.sizes, result.type)


@each_sample
def test_batch_is_a_loop_over_the_members_whichever_inputs_they_share(name):
    nodes = [sample(name, seed)[0].node for seed in range(MEMBERS)]
    op, sizes, members = nodes[0].op, nodes[0].sizes, [computed(node.inputs) for node in nodes]
    for shared in list(itertools.product([False, True], repeat=len(members[0])))[:-1]:
        stacks = [np.stack(each[: 1 if one else None]) for *each, one in zip(*members, shared, strict=True)]
        found = op.batch(MEMBERS, sizes, *map(constant, stacks))
        got = computed(spread(x, MEMBERS) for x in ([found] if isinstance(found, Value) else found))
        for member in range(MEMBERS):
            want = op.evaluate(sizes, *(x[member % len(x)] for x in stacks))
            assert_close([x[member] for x in got], want if isinstance(want, list) else [want], 1e-12)


@pytest.mark.parametrize("name", [name for name in SAMPLES if name != "lu" and sample(name)[0].is_float])
def test_jvp_is_the_slope_and_vjp_its_transpose(name):
    result, given = sample(name)
    rng = np.random.default_rng(1)
    weights = rng.normal(size=result.shape)
    cotangents = result.op.joint_vjp(result.node, {result: constant(weights)})
    for x in (x for x in given if x.is_float):
        line, at = rng.normal(size=x.shape), result.inputs.index(x)
        tangent = result.op.jvp(result, *(constant(line) if each is x else None for each in result.inputs))
        ends = [
            SAMPLES[name][0](*(constant(x.op.array + by * line) if each is x else each for each in given))
            for by in (1e-6, -1e-6)
        ]
        forward, backward, above, below = computed([tangent, cotangents[at], *ends])
        assert_close([forward, np.vdot(backward, line)], [(above - below) / 2e-6, np.vdot(forward, weights)])


@each_sample
def test_positions_along_a_source_axis_are_independent(name):
    result, _ = sample(name)
    op, sizes, arrays = result.op, result.node.sizes, computed(result.inputs)

    def evaluated(arrays):
        found = op.evaluate(sizes, *arrays)
        return found[0] if isinstance(found, list) else found

    for axis in range(result.ndim):
        if (sources := op.source_axes(result, axis)) is not None:
            rolled = [np.roll(x, 1, sources[at]) if at in sources else x for at, x in enumerate(arrays)]
            assert_close([evaluated(rolled)], [np.roll(evaluated(arrays), 1, axis)], 1e-12)
