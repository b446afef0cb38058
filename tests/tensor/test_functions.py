"""Each row is one expression, read by NumPy and by the engine in every dtype, and differentiated."""

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_like_numpy, assert_same, check_gradient, draw, run, scalar_of

SHAPE = (2, 3, 4)
AXES = [None, 0, -1, (0, 2), ()]
MODES = ["constant", "edge", "reflect", "symmetric", "wrap"]

EXPRESSIONS = {
    "sums": lambda m, x: [f(x, axis) for f in (m.sum, m.prod, m.mean) for axis in AXES],
    "spreads": lambda m, x: [m.var(x), m.std(x, 1), x.var((0, 2), ddof=1), x.std(-1, keepdims=True)],
    "extremes": lambda m, x: [f(x, axis) for f in (m.max, m.min, m.all, m.any) for axis in AXES],
    "positions": lambda m, x: [
        x.argmax(),
        x.argmin(1),
        m.argmax(x, -1, keepdims=True),
        x.max(1, keepdims=True),
    ],
    "cumsum": lambda m, x: [m.cumsum(x), x.cumsum(1), m.cumsum(x, -1, "float64"), x.sum(dtype="float64")],
    "dot": lambda m, x: [m.dot(x, x[0].T), m.dot(x[0, 0], x[1, 1]), x.dot(x.mT), m.dot(x[0, 0, 0], x)],
    "matmul": lambda m, x: [x @ x.mT, x[0] @ x.mT, x @ x[0, 0], x[0, :, 0] @ x, x[:, None] @ x[:1].mT],
    "tensordot": lambda m, x: [
        m.tensordot(x, x[0]),
        m.tensordot(x, x, ([0, 2], [0, 2])),
        m.tensordot(x[0, 0], x[0], 0),
        m.outer(x[0], x[1, 0]),
    ],
    "reshape": lambda m, x: [
        x.reshape(-1, 4),
        m.reshape(x, (x.shape[2], -1, x.shape[0])),
        x.reshape(x.shape[::-1]),
        x.flatten(),
        m.ravel(x.T),
    ],
    "axes": lambda m, x: [
        x.T,
        x.transpose(1, -1, 0),
        m.swapaxes(x, 0, 1),
        m.moveaxis(x, (0, 1), (-1, 0)),
        m.expand_dims(x, (0, -1)),
        m.squeeze(x[:1], 0),
        m.flip(x),
        m.flip(x, (0, 2)),
        m.broadcast_to(x[:, :1], (2, 2, 5, 4)),
    ],
    "joins": lambda m, x: [
        m.concatenate([x, x[:, :1], x[:, :0]], 1),
        m.concatenate([x, x[0]], axis=None),
        m.concatenate([x[:, :, :1], x[:, :, 1:2]], -1),
        m.stack([x, x[::-1]], -2),
        m.stack([x[0, 0, 0], x[1, 1, 1]]),
    ],
    "split": lambda m, x: [*m.split(x, 2, -1), *m.split(x, 1), *m.split(x, [1, 1, 9], 1), *m.split(x, [-1])],
    "take": lambda m, x: [m.take(x, [5, -1]), x.take([[0, 2], [2, 2]], 1), m.take(x, 1, -1), x.take([], 0)],
    "take along": lambda m, x: [
        m.take_along_axis(x, m.argmax(x, 1, keepdims=True), 1),
        m.take_along_axis(x, np.array([[[3, 0, -1]]]), -1),
        m.take_along_axis(x[:1], np.zeros((2, 1, 4), "int8"), 1),
        m.take_along_axis(x, np.array([7, 7]), None),
    ],
    "diagonals": lambda m, x: [
        *(m.diag(y, k) for y in (x[0], x[0, 0]) for k in (0, 2, -1, 5)),
        m.diagonal(x, 1, 2, 0),
        x.trace(-1, 1, 2),
    ],
    "triangles": lambda m, x: [m.tril(x), m.triu(x, 1), m.tril(x[0], -1), m.triu(x[0, 0])],
    "tile": lambda m, x: [m.tile(x, 2), m.tile(x[0], (2, 1, 3)), m.tile(x, (0, 1)), m.tile(x, x.shape[:1])],
    "repeat": lambda m, x: [
        m.repeat(x, 2),
        x.repeat(x.shape[0], 1),
        m.repeat(x, [2, 0, 1], 1),
        m.repeat(x, [2], -1),
        m.repeat(x, m.arange(4) % 3, 2),
        m.repeat(x[0, 0, 0], 3),
    ],
    "roll": lambda m, x: [m.roll(x, 5), m.roll(x, -1, 1), m.roll(x, (1, x.shape[1]), (0, 2))],
    "pad": lambda m, x: [
        *(m.pad(x, ((0, 1), (7, 0), (2, 9)), mode) for mode in MODES),
        *(m.pad(x[:1, 0], 2, mode) for mode in MODES),
        m.pad(x, (1, x.shape[0]), constant_values=1),
        m.pad(x[0], 1, constant_values=((1, 0), (0, 1))),
        m.pad(x[0], np.array([[1], [2]]), constant_values=(0, 1)),
    ],
    "masks": lambda m, x: [x[x > 0], x[:, x[0, :, 0] > 0], x[x[..., 0] > 0, 1:], x[x != x], x[[True, False]]],
    "like": lambda m, x: [
        m.zeros_like(x),
        m.ones_like(x, "int8"),
        m.full_like(x, 1),
        m.full((2, 4), x[0, 0]),
    ],
}
EINSUMS = {
    "ij,jk->ik": [(2, 3), (3, 4)],
    "ij,kj": [(2, 3), (4, 3)],
    "ba": [(2, 3)],
    "ii": [(3, 3)],
    "iji->ji": [(3, 2, 3)],
    "iijj,j->i": [(2, 2, 3, 3), (3,)],
    "bij, bjk -> kbi": [(2, 3, 4), (2, 4, 5)],
    "...ij,...jk": [(5, 1, 2, 3), (4, 3, 2)],
    "i...,i...->...": [(3, 2), (3, 4, 1)],
    "i,j,k->kji": [(2,), (3,), (4,)],
    "ab,cd,bc,d->": [(2, 3), (4, 5), (3, 4), (5,)],
    "ij,ij->i": [(2, 1), (1, 3)],
    ",i->i": [(), (3,)],
    "ij,jK": [(2, 0), (0, 3)],
}


def sample(dtype):
    [x] = draw(3, SHAPE)
    kind = np.dtype(dtype).kind
    return x.astype(dtype) if kind == "f" else x > 0 if kind == "b" else (x * 4).astype("int8").astype(dtype)


@pytest.mark.parametrize("name", EXPRESSIONS)
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "float32", "float64"])
def test_values_and_dtypes_are_numpys(name, dtype):
    assert_like_numpy(EXPRESSIONS[name], sample(dtype))


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_gradient(name):
    check_gradient(lambda x: EXPRESSIONS[name](T, x), sample("float64"))


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_a_float16_gradient_is_float16_and_close(name):
    def gradient(x):
        cost = scalar_of([y.astype("float64") for y in EXPRESSIONS[name](T, x)])
        return se.grad(cost, x, disconnected_inputs="ignore")

    x = sample("float16")
    got, want = run(gradient, x), run(gradient, x.astype("float64"))
    assert got.dtype == "float16"
    np.testing.assert_allclose(got, want, atol=0.01 * abs(want).max())


def test_compositions_on_every_device(device):
    def expression(m, x):
        return [
            m.einsum("bij,bkj->bik", x, x),
            m.pad(x, 2, "reflect"),
            m.tile(x, 2),
            m.diag(x[0, 0], 1),
            m.take_along_axis(x, m.argmax(x, 1, keepdims=True), 1),
            x[x > 0],
        ]

    x = sample("float32")
    assert_same(run(lambda x: expression(T, x), x), expression(np, x))


@pytest.mark.parametrize("subscripts", EINSUMS)
def test_einsum(subscripts):
    arrays = draw(4, *EINSUMS[subscripts])
    for given in (arrays, [a > 0 for a in arrays], [(a * 9).astype("int16") for a in arrays]):
        assert_like_numpy(lambda m, *xs: m.einsum(subscripts, *xs), *given)
    check_gradient(lambda *xs: T.einsum(subscripts, *xs), *arrays)


def test_einsum_takes_lists_of_axes():
    def expression(m, a, b):
        return [
            m.einsum(a, [0, 1], b, [1, 2], [2, 0]),
            m.einsum(a, [..., 30], b, [30, 1]),
            m.einsum(a, [1, 0]),
        ]

    assert_like_numpy(expression, *draw(5, (2, 3), (3, 4)))


def test_einsum_does_not_form_the_whole_product():
    a, b, c = (T.matrix(name) for name in "abc")
    f = se.function([a, b, c], T.einsum("ij,kl,jk->il", a, b, c))
    ones = np.ones((50, 50), "float32")
    assert f(ones, ones, ones)[0, 0] == 2500
    assert f.stats.peak_bytes < 20 * ones.nbytes


def test_empty_arrays():
    def expression(m, x):
        sums = [x.sum(0), x.prod(), x.all(0), x.any(), x.max(1), x.argmin(1), x.cumsum(0), x.T @ x]
        return [*sums, m.pad(x, 1), m.tile(x, 2), x.repeat(2, 0), m.diag(x), m.roll(x, 1, 0), x[x > 0]]

    assert_like_numpy(expression, np.zeros((0, 3)))


def test_nan_wins_a_reduction():
    x = np.array([[1, np.nan, np.nan], [-np.inf, 2, 2]])
    assert_like_numpy(lambda m, x: [x.max(1), x.min(0), x.argmax(1), x.argmin(1), x.sum(1)], x)


def test_float16_sums_run_in_float32():
    def build(x):
        return [x.sum(0), x.mean(), x.T @ x, x.cumsum(0)[-1], T.einsum("ij->j", x), T.logsumexp(x)]

    want = [[5000] * 2, 1, [[5000] * 2] * 2, [5000] * 2, [5000] * 2, 1 + np.log(10000)]
    assert_same(run(build, np.ones((5000, 2), "float16")), [np.float16(each) for each in want])


def test_softmaxes_are_stable():
    x = np.array([[1000.0, 1001, -np.inf], [-1000, -1000, -2000]])
    total = np.logaddexp.reduce(x, 1, keepdims=True)
    got = run(
        lambda x: [T.logsumexp(x, 1), T.softmax(x), T.log_softmax(x), se.grad(T.logsumexp(x, 1).sum(), x)], x
    )
    assert_same(got, [total[:, 0], np.exp(x - total), x - total, np.exp(x - total)])
    check_gradient(lambda x: [T.logsumexp(x, (0, 2)), T.softmax(x, 1), T.log_softmax(x)], sample("float64"))


@pytest.mark.parametrize("x", [[2.0, 0, 3], [0.0, 0, 3], [0.0, 0, 0]])
def test_gradient_of_a_product_with_zeros(x):
    check_gradient(T.prod, np.array(x))


def test_creation_from_symbolic_integers():
    def expression(m, n, k):
        ranges = [m.arange(n), m.arange(n, k, -2), m.arange(k, n, 3), m.arange(n, k), m.arange(0, 1, 1 / n)]
        return [
            *ranges,
            m.eye(n, dtype="int8"),
            m.eye(2, n, k, "float64"),
            m.zeros((n, 2), "bool"),
            m.full(n, k),
        ]

    assert_like_numpy(expression, np.int64(4), np.int64(-1))


def test_the_default_dtype_is_floatx():
    made = [T.zeros(2), T.ones(2), T.eye(2), T.arange(2.0), T.full(2, 0.5), T.constant([0.5]), T.vector()]
    assert {x.dtype for x in made} == {"float32"}


def test_theano_spellings():
    def build(x):
        comparisons = [f(x, 2) for f in (T.eq, T.neq, T.lt, T.le, T.gt, T.ge)]
        shaped = [T.shape_padleft(x), T.shape_padright(x, 2), x.dimshuffle("x", 0), x[None].dimshuffle(1)]
        return [*comparisons, *shaped, T.alloc(x, 2, x.shape[0]), T.sqr(x), T.switch(x - 2, x, 0)]

    x = np.arange(1, 4)
    want = [x == 2, x != 2, x < 2, x <= 2, x > 2, x >= 2, x[None], x[:, None, None], x[None], x]
    assert_same(run(build, x), [*want, [x, x], x * x, [1, 0, 3]])
    declared = [T.iscalar(), T.lvector(), T.fmatrix(), T.dtensor3()]
    assert [(y.dtype, y.ndim) for y in declared] == [
        ("int32", 0),
        ("int64", 1),
        ("float32", 2),
        ("float64", 3),
    ]


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize(
    "misfit",
    [
        lambda x: T.split(x, 2, 1),
        lambda x: T.take(x, 24),
        lambda x: T.take_along_axis(x, np.zeros((3, 1, 1), "int64"), 1),
        lambda x: T.take_along_axis(x, [0], 1),
        lambda x: T.einsum("iij", x),
        lambda x: T.einsum("ijk,j", x, x[0, 0]),
        lambda x: T.einsum("ij", x),
        lambda x: T.repeat(x, [1, 2], 1),
        lambda x: T.repeat(x, [1, -2], 0),
        lambda x: T.repeat(x, T.arange(2) - 1, 0),
        lambda x: T.tile(x, -1),
        lambda x: T.pad(x, (1, -1)),
        lambda x: T.pad(x[:0], 1, "edge"),
        lambda x: T.diag(x),
        lambda x: x[:, [True, False]],
        lambda x: x[x[0] > 0],
        lambda x: x[:0].max(0),
        lambda x: x.sum(3),
        lambda x: T.concatenate([x, x[:, :1]]),
        lambda x: x.reshape(5, -1),
        lambda x: T.specify_shape(x, (2, None, 5)),
    ],
)
def test_shapes_that_do_not_fit_are_refused(misfit, declared):
    with pytest.raises(se.ShapeError):
        run(misfit, sample("float32"), declared=declared)


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda x: T.einsum("ij,jk", x), ValueError, "names 2 operand"),
        (lambda x: T.einsum("i1", x), ValueError, "not made of letters"),
        (lambda x: T.einsum("ij->k", x), ValueError, "each letter of the output"),
        (lambda x: T.einsum("...j->j", x), ValueError, "needs ... too"),
        (lambda x: T.pad(x, 1, "median"), ValueError, "the choices are"),
        (lambda x: T.pad(x, (1, 2, 3)), ValueError, "pad_width must be"),
        (lambda x: T.pad(x, 1, "edge", constant_values=1), ValueError, "no meaning"),
        (lambda x: T.stack(x, x), TypeError, "a list of arrays"),
        (lambda x: T.split(x, 0), ValueError, "at least one section"),
        (lambda x: T.take(x, 0.5), TypeError, "integer indices"),
        (lambda x: T.repeat(x, 1.5), TypeError, "integer counts"),
        (lambda x: T.zeros(2.0), TypeError, "must be an integer"),
        (lambda x: x.sum((0, 0)), ValueError, "repeated"),
    ],
)
def test_misuse(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse(T.matrix("x"))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float32"])
def test_differences_are_numpys(dtype):
    def differences(m, x):
        return [m.diff(x), m.diff(x, 0), m.diff(x, 2, 0), m.diff(x, 5), m.diff(m.asarray(x, "float64"))]

    assert_like_numpy(differences, np.random.default_rng(0).integers(3, size=(3, 4)).astype(dtype))
