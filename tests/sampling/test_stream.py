import copy
import math
import pickle

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.ops.leaves import constant
from scanengine.sampling.bits import WORD, Key
from tests.numeric import assert_close, check_gradient, draw

N = 40_000


def assert_frequencies(counts, probabilities):
    """Pearson's statistic, with the rare outcomes pooled, lies within five deviations of its mean."""
    counts, expected = np.asarray(counts), np.sum(counts) * np.asarray(probabilities)
    assert not counts[expected == 0].any()
    common = expected >= 10
    counts = np.append(counts[common], counts[~common].sum())
    expected = np.append(expected[common], expected[~common].sum())
    statistic = ((counts - expected) ** 2 / np.maximum(expected, 1)).sum()
    assert statistic < len(counts) + 5 * math.sqrt(2 * len(counts))


def assert_binomial(samples, n, p):
    def probability(k):
        ways = math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
        return math.exp(ways + k * math.log(p) + (n - k) * math.log1p(-p))

    outcomes = range(samples.min(), samples.max() + 1)
    assert_frequencies(np.bincount(samples - outcomes[0]), [probability(k) for k in outcomes])


def all_kinds(stream, size):
    return [
        *(stream.uniform(size=size, dtype=dtype) for dtype in ("float16", "float32", "float64")),
        stream.uniform(-1, 2, size),
        stream.normal(1, 2, size),
        stream.normal(size=size, dtype="float64"),
        stream.binomial(1, 0.3, size),
        stream.binomial(40, 0.1, size),
        stream.binomial(1000, 0.7, size),
        stream.multinomial(1, [0.2, 0.8], size),
        stream.categorical([0.0, 1.0, -1.0], size),
    ]


def test_the_bits_are_splitmix64s():
    words = [int(T.TensorVariable(Key(constant(0, WORD)).child(at).word).eval()) for at in range(3)]
    assert words == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


def test_every_device_draws_the_same_bits(compiled_device):
    def two_calls(device):
        stream = se.RandomStream(7)
        f = se.function([], [*all_kinds(stream, 50), se.scan(stream.normal, n_steps=3)[0]], device=device)
        return [x.tobytes() for x in f() + f()]

    assert two_calls(compiled_device) == two_calls("reference")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_uniform(dtype):
    x = se.RandomStream(0).uniform(size=N, dtype=dtype).eval()
    assert x.dtype == dtype
    assert 0 <= x.min() <= x.max() < 1
    cells = (x.astype("float64") * 8).astype(int)
    assert_frequencies(np.bincount(cells[::2] * 8 + cells[1::2]), [1 / 64] * 64)


def test_normal():
    x = se.RandomStream(1).normal(3, [0.5, 2], size=(N, 2)).eval()
    edges = np.linspace(-4, 4, 33)
    below = [0, *((1 + math.erf(edge / math.sqrt(2))) / 2 for edge in edges), 1]
    for column in ((x - 3) / [0.5, 2]).T:
        assert_frequencies(np.bincount(np.digitize(column, edges), minlength=34), np.diff(below))


@pytest.mark.parametrize(
    ("n", "p"), [(1, 0.3), (8, 0.9), (9, 0.5), (20, 0.5), (300, 0.04), (300, 0.97), (10**9, 1e-6)]
)
def test_binomial(n, p):
    assert_binomial(se.RandomStream(2).binomial(n, p, size=N).eval(), n, p)


def test_binomial_with_symbolic_parameters_of_every_regime():
    n, p = T.lvector(), T.dvector()
    f = se.function([n, p], se.RandomStream(3).binomial(n, p, size=(N, n.shape[0])))
    x = f([3, 500, 0, 50, 50], [0.4, 0.6, 0.5, 0, 1])
    assert_binomial(x[:, 0], 3, 0.4)
    assert_binomial(x[:, 1], 500, 0.6)
    assert (x[:, 2:] == [0, 0, 50]).all()


@pytest.mark.parametrize("n", [1, 5, 200])
def test_multinomial(n):
    pvals = np.array([[0.1, 0, 0.6, 0.3, 0], [0.5, 0.25, 0, 0, 0.25]])
    x = se.RandomStream(4).multinomial(n, pvals, size=(N // 4, 2)).eval()
    assert (x.sum(-1) == n).all()
    assert_binomial(x[:, 0, 2], n, 0.6)
    for row in range(2):
        assert_frequencies(x[:, row].sum(0), pvals[row])


def test_categorical():
    logits = np.float32([-np.inf, 1000, 1001, 999, -np.inf])
    x = se.RandomStream(5).categorical(np.tile(logits, (N, 1))).eval()
    weights = np.exp(logits - 1000.0)
    assert_frequencies(np.bincount(x, minlength=5), weights / weights.sum())


def test_shapes_and_dtypes():
    stream, x = se.RandomStream(0), T.tensor(shape=(2, 1), dtype="float64")
    draws = [
        stream.uniform(),
        stream.normal(x, np.ones(3)),
        stream.binomial(p=x, dtype="bool"),
        stream.multinomial([20, 30], [0.5, 0.25, 0.25]),
        stream.categorical(x, size=(4, 2)),
        stream.uniform(size=(0, x.shape[0])),
    ]
    found = [(y.dtype.name, y.shape) for y in se.function([x], draws)(np.ones((2, 1)))]
    dtypes = ["float32", "float64", "bool", "int64", "int64", "float32"]
    assert found == list(zip(dtypes, [(), (2, 3), (2, 1), (2, 3), (4, 2), (0, 2)], strict=True))


def test_calls_draws_steps_and_functions_never_repeat(device):
    stream = se.RandomStream(6)

    def pair():
        return stream.uniform(size=2, dtype="float64")

    nested, _ = se.scan(lambda: T.stack([pair(), *se.scan(pair, n_steps=3)[0]]), n_steps=3)
    once = pair()
    f, g = se.function([], [nested, once, pair()]), se.function([], [once])
    drawn = np.concatenate(f() + g() + f() + g(), axis=None)
    assert len(set(drawn)) == len(drawn)


def test_neighbouring_seeds_calls_and_steps_are_uncorrelated():
    def two_calls(seed):
        stream = se.RandomStream(seed)
        f = se.function([], se.scan(lambda: stream.uniform(size=N), n_steps=2)[0])
        return [*f(), *f()]

    assert abs(np.corrcoef(two_calls(0) + two_calls(1)) - np.eye(8)).max() < 5 / math.sqrt(N)


def test_a_draw_from_outside_a_loop_is_the_same_at_every_step():
    noise = se.RandomStream(0).normal()
    assert len(set(se.scan(lambda: noise, n_steps=3)[0].eval())) == 1


def test_seeding_again_repeats_the_draws():
    stream = se.RandomStream(8)
    f = se.function([], stream.normal(size=3))
    first = [f(), f()]
    stream.seed(8)
    assert_close([f(), f()], first, tol=0)
    assert (
        se.RandomStream().uniform(dtype="float64").eval() != se.RandomStream().uniform(dtype="float64").eval()
    )


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_stream_continues_the_same_draws(duplicate):
    stream = se.RandomStream(0)
    stream.uniform().eval()
    drawn = [[each.uniform().eval(), each.normal().eval()] for each in (stream, duplicate(stream))]
    assert drawn[0] == drawn[1]


def test_spawned_streams_are_repeatable_and_unlike_all_others():
    def family(seed):
        parent = se.RandomStream(seed)
        children = parent.spawn(2) + parent.spawn(1)
        return [float(x.uniform(dtype="float64").eval()) for x in (parent, *children, *children[0].spawn(1))]

    assert family(0) == family(0)
    assert len({*family(0), *family(1)}) == 10
    assert family(0)[0] == se.RandomStream(0).uniform(dtype="float64").eval()


def test_no_default_updates_freezes_all_streams_or_those_listed():
    streams = [se.RandomStream(0), se.RandomStream(1)]
    draws = T.stack([se.scan(stream.uniform, n_steps=1, strict=True)[0][0] for stream in streams])
    for frozen, repeats in [(True, [True, True]), (streams[:1], [True, False]), (False, [False, False])]:
        f = se.function([], draws, no_default_updates=frozen)
        assert (f() == f()).tolist() == repeats


def test_a_failed_call_draws_nothing():
    at = T.lscalar()
    f, g = (se.function([at], se.RandomStream(9).uniform(size=2)[at]) for _ in range(2))
    with pytest.raises(IndexError):
        f(2)
    assert f(0) == g(0)


@pytest.mark.parametrize("options", [{}, {"checkpoint": 2}, {"truncate_gradient": 3}], ids=str)
def test_a_gradient_sees_the_forward_draws(options):
    stream, x = se.RandomStream(10), T.dmatrix()
    y, _ = se.scan(lambda row: row * stream.normal(size=row.shape), x, **options)
    noise, gradient = se.function([x], [y, se.grad(y.sum(), x)])(np.ones((5, 2)))
    noise[: -options.get("truncate_gradient", 5)] = 0
    assert_close([gradient], [noise])


def test_gradients_reach_the_parameters_of_continuous_draws():
    stream = se.RandomStream(11)

    def build(a, b):
        def step(h):
            return stream.normal(h * a, b * b) * stream.binomial(1, 0.7, a.shape) + stream.uniform(a, h + 2)

        return se.scan(step, outputs_info=a, n_steps=4, checkpoint=3)[0]

    check_gradient(build, *draw(0, 3, 3))


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda s: s.binomial(1, 1.5), ValueError, "p must lie in"),
        (lambda s: s.binomial(-1), ValueError, "n must lie in"),
        (lambda s: s.binomial(0.5), TypeError, "must be an integer"),
        (lambda s: s.normal(0, -1), ValueError, "scale must lie in"),
        (lambda s: s.uniform(0, 1e5, dtype="float16"), ValueError, "high must lie in"),
        (lambda s: s.spawn(-1), ValueError, "cannot be negative"),
        (lambda s: s.uniform(dtype="int32"), TypeError, "gives floats"),
        (lambda s: s.uniform([0, 0, 0], size=2), se.ShapeError, "uniform"),
        (lambda s: s.uniform(size=-1), se.ShapeError, "uniform"),
        (lambda s: s.categorical(1.0), se.ShapeError, "categorical"),
    ],
)
def test_misuse(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse(se.RandomStream(0))
