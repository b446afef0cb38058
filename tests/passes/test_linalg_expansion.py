"""What linear algebra expands to, and that each form agrees with the interpreter."""

from collections import Counter

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.graph.walk import ancestors
from scanengine.ops.elementwise import Elementwise
from scanengine.ops.linalg import LU
from scanengine.ops.scan import Scan
from scanengine.passes import pipeline
from scanengine.passes.linalg import MAX_UNROLLED, MAX_UNROLLED_IN_STEP, expand_linalg
from scanengine.passes.rewrite import PassTarget
from scanengine.shapecheck.guards import with_guards

LOOPED = MAX_UNROLLED + 1
FAST_RUN = list(pipeline.PIPELINES["fast_run"])


def nodes_after(passes, *outputs):
    _, roots = with_guards([x._value for x in outputs], [], "runtime", values={}, atoms={})
    return ancestors(pipeline.optimise(roots, passes, PassTarget(8)), bodies=True)


def matrix(*shape):
    return T.tensor(shape=shape, dtype="float64")


def operands(batch, n, dtype="float64"):
    """Each matrix needs swaps of its own."""
    rng = np.random.default_rng(n)
    places = rng.permuted(np.broadcast_to(np.arange(n), (*batch, n)), axis=-1)
    a = rng.uniform(-0.5, 0.5, (*batch, n, n)) + 3 * np.eye(n)[places]
    return a.astype(dtype), rng.normal(size=(*batch, n, 2)).astype(dtype)


def everything(a, b):
    results = [T.linalg.solve(a, b), *T.linalg.slogdet(a), T.linalg.cholesky(a @ a.mT)]
    return [*results, *se.grad(sum(T.sin(x).sum() for x in results), [a, b])]


def assert_like_reference(build, *arrays, tol=1e-10):
    expected = se.jit(build, device="reference")(*arrays)
    for got, wanted in zip(se.jit(build)(*arrays), expected, strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(got, wanted, rtol=tol, atol=tol)


def test_one_factorisation_serves_every_use_of_a_matrix_and_two_derivatives():
    a, b = matrix("n", "n"), matrix(3, "n", "k")
    cost = T.linalg.solve(a, b).sum() * T.linalg.slogdet(a)[1] + T.linalg.inv(a).sum()
    second = se.grad((se.grad(cost, a) ** 2).sum(), a)
    nodes = nodes_after(FAST_RUN[: FAST_RUN.index(expand_linalg)], cost, second)
    assert sum(isinstance(node.op, LU) for node in nodes) == 1


def test_one_row_is_a_division():
    nodes = nodes_after(FAST_RUN, T.linalg.solve(matrix(1, 1), matrix(1, 4)))
    assert [node.op.label for node in nodes if isinstance(node.op, Elementwise)] == ["divide"]


def test_a_few_rows_take_no_loop_no_mask_and_no_spare_arithmetic():
    labels = Counter(
        node.op.label for node in nodes_after(FAST_RUN, T.linalg.solve(matrix(4, 4), matrix(4, 9)))
    )
    assert not any(label.startswith(("scan", "iota", "gather", "sum")) for label in labels)
    assert (labels["divide"], labels["multiply"]) == (6 + 4, 14 + 12)


@pytest.mark.parametrize(("batch", "loops"), [((), 1), ((2,), 4)])
def test_a_recurrence_unrolls_more_rows_of_a_single_matrix(batch, loops):
    a = matrix(9, *batch, MAX_UNROLLED_IN_STEP, MAX_UNROLLED_IN_STEP)
    final, _ = se.recur(lambda x, a_t: (T.linalg.solve(a_t, x), None), a[0], a)
    assert sum(isinstance(node.op, Scan) for node in nodes_after(FAST_RUN, final)) == loops


def test_a_gradient_keeps_no_stage_of_the_elimination():
    a = matrix(50, 50)
    nodes = nodes_after(FAST_RUN, *everything(a, matrix(50, 2)))
    stacked = [x.value for node in nodes if isinstance(node.op, Scan) for x in node.op.stacks]
    assert max(np.prod(x.shape) for x in stacked) == 50


def test_jit_unrolls_for_the_sizes_that_it_sees(monkeypatch):
    loops = []

    def count_loops(roots, target):
        loops.append(sum(isinstance(node.op, Scan) for node in ancestors(roots)))
        return roots

    monkeypatch.setitem(pipeline.PIPELINES, "fast_run", (*FAST_RUN, count_loops))
    solve = se.jit(T.linalg.solve, device="cpu")
    for n in (3, 2, 0, 1, 9):  # the first change of size frees it
        a, b = operands((), n)
        np.testing.assert_allclose(solve(a, b), np.linalg.solve(a, b))
    assert loops[:2] == [0, 3]


@pytest.mark.parametrize(
    ("batch", "n"), [((), 0), ((2,), 1), ((), 3), ((5,), MAX_UNROLLED), ((), LOOPED), ((2, 3), LOOPED)]
)
def test_values_and_gradients_are_the_interpreters(compiled_device, batch, n):
    assert_like_reference(everything, *operands(batch, n))


@pytest.mark.parametrize("optimizer", ["None", "fast_compile"])
def test_every_optimizer_expands(compiled_device, optimizer):
    with se.config.change(optimizer=optimizer):
        assert_like_reference(lambda a, b: [T.linalg.solve(a, b)], *operands((), 2, "float16"), tol=2e-3)


@pytest.mark.parametrize("n", [2, MAX_UNROLLED_IN_STEP + 1])
def test_in_a_step_with_a_matrix_that_changes_and_one_that_does_not(compiled_device, n):
    def build(a, b):
        def step(x, a_t):
            return T.linalg.solve(a_t, x) + T.linalg.solve(a[0], b[0]), T.linalg.slogdet(a_t + x[0, 0] / 9)[1]

        final, sizes = se.recur(step, b[0], a)
        return [final, sizes, *se.grad(final.sum() + sizes.sum(), [a, b])]

    assert_like_reference(build, *operands((3,), n))


@pytest.mark.parametrize("n", [3, LOOPED])
def test_a_matrix_without_an_answer_spoils_only_its_own_results(device, n):
    a = np.tile(np.eye(n) + 1, (2 + n * n, 1, 1))
    a[1, :, 1] = 0
    a[2:].reshape(n * n, n * n)[np.diag_indices(n * n)] = np.nan
    sign, size, inverse, root = se.jit(
        lambda a: [*T.linalg.slogdet(a), T.linalg.inv(a), T.linalg.cholesky(a)]
    )(a)
    assert all(np.isfinite(x[0]).all() for x in (sign, size, inverse, root))
    assert (sign[1], size[1]) == (0, -np.inf)
    assert not np.isfinite(inverse[1]).all()
    assert np.isnan(root[1, 1, 1])
    assert all(np.isnan(x[2:]).all() for x in (sign, size, inverse))
    assert np.isnan(root[2:]).any((1, 2)).tolist() == np.tri(n, dtype=bool).ravel().tolist()
    assert not np.triu(root, 1).any()
