"""Each op gives PyTensor's values and gradients."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions.dist_math import check_parameters
from pymc.pytensorf import compile as compile_as_pymc
from pytensor import gradient
from pytensor.assumptions.specify import assume
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import deep_copy_op, view_op
from pytensor.conditional import ifelse
from pytensor.graph.traversal import toposort
from pytensor.raise_op import Assert
from pytensor.scan.op import Scan, ScanInfo
from pytensor.scan.utils import until
from pytensor.tensor.linalg.summary import SLogDet
from pytensor.tensor.math import Min
from pytensor.tensor.reshape import join_dims, split_dims
from pytensor.tensor.shape import Shape_i

import scanengine as se
import scanengine.tensor as T
from scanengine.pymc._table import TABLE
from scanengine.pymc._translate import Translation, inner_nodes
from tests.pymc.models import INTERPRETED, noise, scan

X, V, K = pt.dmatrix("x"), pt.dvector("v"), pt.lvector("k")
INPUTS = {X: np.abs(np.tanh(noise(4, 4))) * 0.9 + 0.05, V: noise(4, seed=1), K: np.array([2, 0, 2, 3])}
POSITIVE = X @ X.T + pt.eye(4)
BATCH = pt.stack([POSITIVE, 2 * POSITIVE, POSITIVE @ POSITIVE])
UNARY = """neg reciprocal sqr abs sign exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh
arcsin arccos arctan arcsinh arctanh sigmoid softplus erf erfc erfcx erfinv gammaln psi tri_gamma identity"""
BINARY = "add sub mul true_div pow mod int_div arctan2 maximum minimum logaddexp eq neq lt le gt ge"


def called(x, v):
    a, b = X.type(), V.type()
    return OpFromGraph([a, b], [a @ b, b * 2])(x, v)


def inner_loop(row, h):
    return scan(lambda x, total: pt.tanh(total * x + 1), [row], [h])[-1]


CASES = {
    **{name: getattr(pt, name)(X) for name in UNARY.split()},
    **{name: getattr(pt, name)(X, V) for name in BINARY.split()},
    "arccosh": pt.arccosh(X + 1),
    "log1mexp": pt.log1mexp(-X),
    "gamma": pt.gamma(V * 3),
    "polygamma": pt.polygamma(2, X),
    "xlogy": [pt.special.xlogy(K, X[0]), pt.special.xlog1py(V, X[1])],
    "rounding": [f(V * 3) for f in (pt.floor, pt.ceil, pt.trunc, pt.round)],
    "rounding halves": [pt.round(K / 2 - 1, mode) for mode in ("half_to_even", "half_away_from_zero")],
    "many operands": [pt.add(X, V, K), pt.mul(X, V, K, 2)],
    "ties": [pt.maximum(V, V[0]), pt.minimum(V[1], V), pt.clip(X, X[0, 0], X[0, 0] + 0.2)],
    "integers": [K / 3, K // -2, K % 3, K**2, K.astype("int8") * 3, pt.exp(K), abs(-K), K > V],
    "bits": [K & 1, K | 4, K ^ 3, ~K, (V > 0) & (K > 0), ~pt.isnan(V) | pt.isinf(V)],
    "switch": [pt.switch(V > 0, X, K), pt.switch(K, V, 0), pt.fill(X, V), pt.zeros_like(X)],
    "made by rewrites": [
        Min(axis=(0,))(X),
        *SLogDet()(X),
        pt.tensor_from_scalar(pt.scalar_from_tensor(V[0]) * 2),
    ],
    "conjugate": pytensor.tensor.elemwise.Elemwise(pytensor.scalar.conj)(V),
    "sums": [X.sum(), X.sum(1), X.prod(0), (X > 0.5).sum(0), X.mean(), X.var(1), (V > 0).all(), K.any()],
    "extremes": [
        X.max(),
        X.min(0),
        X.max(1, initial=-np.inf),
        X[:0].max(0, initial=-np.inf),
        X.argmax(1),
        X.argmax(),
    ],
    "softmax": [f(X, axis=axis) for f in (pt.special.softmax, pt.special.log_softmax) for axis in (0, None)],
    "logsumexp": [pt.logsumexp(X), pt.logsumexp(X, axis=1, keepdims=True)],
    "running": [X.cumsum(1), X.cumprod(0), K.cumsum(), pt.diff(X)],
    "order": [
        pt.sort(V),
        pt.argsort(X, 0),
        pt.searchsorted(pt.sort(V), X),
        pt.searchsorted(V, X, sorter=V.argsort()),
    ],
    "shapes": [X.shape, X.shape[::-1] * 2, Shape_i(1)(X), pt.specify_shape(X, (None, V.shape[0])), X.size],
    "reshapes": [
        X.reshape((2, -1)),
        X.ravel(),
        X.dimshuffle(1, "x", 0),
        X[:1].squeeze(0),
        join_dims(BATCH, 1, 2),
    ],
    "split dims": split_dims(X, shape=(2, 2), axis=1),
    "making": [pt.full((2, 4), V), pt.arange(1, K.shape[0], 2), pt.arange(0.5, 3), pt.eye(3, V.shape[0], 1)],
    "joining": [pt.stack([V[0], K[1], 2]), pt.stack([K[0], 1]), pt.concatenate([X, K[None]]), pt.tile(V, 2)],
    "parting": [*pt.split(X, [1, 3], n_splits=2, axis=1), pt.repeat(V, K), pt.roll(X, 1, 0), pt.pad(V, 2)],
    "diagonals": [pt.diag(V), pt.diagonal(X, 1), pt.tril(X), pt.fill_diagonal(X, V[0]), pt.trace(X)],
    "slices": [X[1], X[-1, ::-2], X[K[0] :, None, 1:-1], X[K[3], K[1]], X[: K[0]].shape[0]],
    "gathers": [V[K], X[:, K], X[K, K[::-1]], X[K[:, None], 1:], V[V > 0], X[np.arange(4) % 2 == 0]],
    "writes": [
        X[1].set(V),
        X[:, ::2].inc(V[0]),
        X[K[0], 1:].set(0),
        V[K].inc(X[0]),
        X[[0, 2], [1, 1]].set(V[:2]),
    ],
    "nonzero": [X[(X > 0.5).nonzero()], *K.nonzero(), X[pt.tril_indices(V.shape[0])]],
    "duplicates": pt.inc_subtensor(pt.ones_like(V)[K], K, ignore_duplicates=True),
    "masked writes": [X[X > 0.5].set(V[0]), X[V > 0].inc(V), V[V > 0].set(X[0][V > 0])],
    "products": [X @ V, V @ V, X.dot(K), pt.outer(V, V), BATCH @ X, pt.einsum("ij,j,k->ki", X, V, V)],
    "convolutions": [
        pt.signal.convolve1d(a, b, mode)
        for a, b in [(V, V[:2]), (V[:3], X.ravel()), (X, V)]
        for mode in ("full", "valid")
    ],
    "blocks": [pt.linalg.kron(X, X[:2, :1]), pt.linalg.block_diag(X, X[:1, :2])],
    "cholesky": [pt.linalg.cholesky(x, lower=lower) for x in (POSITIVE, BATCH) for lower in (True, False)],
    "solves": [
        pt.linalg.solve(POSITIVE, V),
        pt.linalg.solve(BATCH, X),
        pt.linalg.solve(POSITIVE, X, b_ndim=1),
    ],
    "symmetric solves": [pt.linalg.solve(POSITIVE, V, assume_a=kind) for kind in ("sym", "pos")],
    "triangular solves": [
        pt.linalg.solve_triangular(X + 1, V, lower=True),
        pt.linalg.solve_triangular(X + 1, X, trans="T"),
        pt.linalg.solve_triangular(X, BATCH, unit_diagonal=True),
        pt.linalg.cho_solve((pt.linalg.cholesky(POSITIVE), True), V),
    ],
    "inverses": [pt.linalg.inv(POSITIVE), pt.linalg.det(BATCH), *pt.linalg.slogdet(X)],
    "matrix functions": [pt.linalg.expm(X), pt.linalg.solve_discrete_lyapunov(X / 4, POSITIVE)],
    "call": called(X, V),
    "branches": [
        ifelse(V[0] > 0, V, X[0]),
        ifelse(V.shape[0] > 9, V, X[0]),
        *ifelse(K[1], [V, X], [-V, X.T]),
    ],
    "checks": [Assert("holds")(V, V[0] < 9, K.shape[0] > 1), check_parameters(V, X > 0)],
    "annotations": [view_op(V), deep_copy_op(V), assume(POSITIVE, symmetric=True)],
    "gradient rules": [
        gradient.zero_grad(V) * V,
        gradient.disconnected_grad(V) * V,
        gradient.grad_clip(V, -0.1, 0.2),
    ],
    "map": scan(lambda x, k: x[k], [X, K]),
    "sequence taps": scan(
        lambda a, b, h: a * h + b, [{"input": V, "taps": [-1, 1]}], [V[0]], go_backwards=True
    ),
    "state taps": scan(
        lambda x, a, b, h: (pt.tanh(a * x + b), h * a, b + h),
        [X],
        [{"initial": X[:3], "taps": [-3, -1]}, V, None],
    ),
    "deep taps": scan(
        lambda a, b: a * b + 1, None, [{"initial": X.ravel()[:12], "taps": [-2, -12]}], n_steps=30
    ),
    "steps from a value": scan(lambda h: h * V, None, [V], n_steps=K[3]),
    "until": scan(lambda h: ([h * 1.5, h.sum()], until(abs(h).max() > 9)), None, [V, None], n_steps=50),
    "nesting": scan(inner_loop, [X], [V[0]]),
    "batch of loops": pt.vectorize(inner_loop, "(n),()->()")(X, V),
    "truncation": scan(lambda x, h: pt.tanh(h * x + V), [X], [V], truncate_gradient=2)[-1],
    "sizes that change": scan(lambda k, h: h + V[: k + 1].sum(), [K], [V[0]]),
    "missing data": pt.switch(K > 0, pt.log(V * K * V) / (K * X[0]) + pt.sqrt(K * X[1]), 0),
}
WITHOUT_GRADIENT = {"duplicates", "rounding halves", "bits", "conjugate", "made by rewrites", "annotations"}
"""PyTensor has none for these."""


def translated(outputs):
    """The arguments and the results."""
    arguments = [T.tensor(x.name, shape=value.shape, dtype=x.dtype) for x, value in INPUTS.items()]
    assert [name for node in toposort(outputs) for name in TABLE.obstacles(node)] == []
    found = Translation(TABLE, check_bounds=True).run(list(INPUTS), outputs, arguments)
    return arguments, [T.as_tensor(x) for x in found]


def cost_of(outputs, cos):
    """Its cotangents differ from element to element."""
    return sum(cos(x).sum() for x in outputs if x.dtype == "float64")


def assert_same(outputs, *, with_gradient=True):
    arguments, results = translated(outputs)
    assert [x.dtype for x in results] == [x.dtype for x in outputs]
    if with_gradient and any(x.dtype == "float64" for x in outputs):
        outputs = [*outputs, *pt.grad(cost_of(outputs, pt.cos), [X, V], disconnected_inputs="ignore")]
        results += se.grad(cost_of(results, T.cos), arguments[:2], disconnected_inputs="ignore")
    with np.errstate(all="ignore"):
        wanted = compile_as_pymc(list(INPUTS), outputs, mode=INTERPRETED, on_unused_input="ignore")
        found = se.function(arguments, results, device="reference", on_unused_input="ignore")
        for got, expected in zip(found(*INPUTS.values()), wanted(*INPUTS.values()), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-8, atol=1e-10, equal_nan=False, strict=True)


def listed(outputs):
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


@pytest.mark.parametrize("name", CASES)
def test_an_op_has_the_values_and_gradients_that_it_has_in_pytensor(name):
    assert_same(listed(CASES[name]), with_gradient=name not in WITHOUT_GRADIENT)


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("structure", ["sym", "pos", "tridiagonal"])
def test_a_solve_reads_only_the_part_that_pytensor_reads(structure, lower):
    assert_same([pt.linalg.solve(X + 9 * pt.eye(4), V, assume_a=structure, lower=lower)], with_gradient=False)


def test_every_rule_has_a_case():
    met = [TABLE.rule_for(node.op) for case in CASES.values() for node in inner_nodes(listed(case))]
    missing = [kind.__name__ for kind, rule in TABLE._rules.items() if not any(rule is x for x in met)]
    assert not missing, ", ".join(missing)


def test_an_untraced_state_ends_with_its_last_value():
    x, h, total = V.type(), V.type(), pt.dscalar()
    info = ScanInfo(1, (), (), (), (), n_nit_sot=1, n_untraced_sit_sot=2, n_non_seqs=0, as_while=False)
    loop = Scan([x, h, total], [h * total, pt.tanh(h * x + 1), total + x @ h], info)
    assert_same(
        [*loop(X.shape[0], X, V, V[0], X.shape[0]), *loop(K[1], X, V, V[0], K[1])[1:]], with_gradient=False
    )


def test_a_subclass_with_a_meaning_of_its_own_is_not_taken_for_its_base():
    assert TABLE.obstacles(gradient.grad_scale(V, 2).owner) == ["GradScale"]


def test_a_call_with_a_gradient_of_its_own_is_not_translated():
    surrogate = OpFromGraph([V], [pt.sign(V)], pullback=lambda inputs, outputs, cotangents: cotangents)
    assert TABLE.obstacles(surrogate(V).owner) == ["OpFromGraph with a gradient of its own"]


def test_the_gradient_of_a_scan_is_not_translated():
    slope = pt.grad(scan(lambda x, h: h * x, [X], [V]).sum(), V)
    assert "Scan that is the gradient of another" in [
        name for node in inner_nodes([slope]) for name in TABLE.obstacles(node)
    ]


def test_an_axis_that_only_happens_to_have_length_one_is_not_broadcast():
    with pytest.raises(se.ShapeError, match="only if it is declared to have length 1"):
        translated([V + V[: X.shape[0] - 3]])
