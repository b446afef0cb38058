import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_same, check_gradient, draw, run

BOUNDS = st.none() | st.integers(-6, 6)
STEPS = st.sampled_from([None, 1, 2, 3, -1, -2])
quick = settings(max_examples=200, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


@st.composite
def keys(draw_from):
    """A shape, and a key for it that is usually valid."""
    shape = tuple(draw_from(st.lists(st.sampled_from([0, 1, 2, 3, 3, 4, 4]), max_size=4)))
    key = []
    for size in shape[: draw_from(st.integers(len(shape) // 2, len(shape)))]:
        positions = (
            st.integers(-size, size - 1) if size and draw_from(st.integers(0, 9)) else st.integers(-5, 5)
        )
        match draw_from(st.sampled_from(["slice", "slice", "integer", "array", "mask"])):
            case "slice":
                key.append(slice(draw_from(BOUNDS), draw_from(BOUNDS), draw_from(STEPS)))
            case "integer":
                key.append(draw_from(positions))
            case "array":
                layout = draw_from(st.sampled_from([(1,), (2,), (2,), (3, 1), (1, 2)]))
                key.append(np.reshape([draw_from(positions) for _ in range(np.prod(layout))], layout))
            case "mask":
                key.append(np.array([draw_from(st.booleans()) for _ in range(size)], bool))
    for extra in draw_from(st.sampled_from([[], [None], [...], [None, ...], [None, None]])):
        key.insert(draw_from(st.integers(0, len(key))), extra)
    return shape, tuple(key)


def evaluate(build, x, key, randomness):
    """``build(x, key)``, where chance decides which of the key's numbers and which sizes are symbolic."""
    values = {}

    def maybe_symbolic(entry):
        if isinstance(entry, slice):
            return slice(*map(maybe_symbolic, (entry.start, entry.stop, entry.step)))
        if entry is None or entry is ... or randomness.random() < 0.4:
            return entry
        return declare(np.asarray(entry))

    def declare(array):
        shape = [n if randomness.random() < 0.5 else None for n in array.shape]
        values[variable := T.tensor(shape=shape, dtype=array.dtype)] = array
        return variable

    result = build(declare(x), tuple(map(maybe_symbolic, key)))
    return se.function(list(values), result)(*values.values())


def arrays_and_sizes(x, key):
    used = sum(entry is not None and entry is not ... for entry in key)
    axes = [e for entry in key for e in ([slice(None)] * (x.ndim - used) if entry is ... else [entry])]
    pairs = zip((entry for entry in axes if entry is not None), x.shape, strict=False)
    return [(np.asarray(e), n) for e, n in pairs if not isinstance(e, slice)]


def has_bad_position(x, key):
    """NumPy lets an index out of range pass in some cases where the result is empty."""
    return any(p.dtype != bool and ((p < -n) | (p >= n)).any() for p, n in arrays_and_sizes(x, key))


@pytest.mark.parametrize("declared", [(0,), (None,)])
def test_an_empty_mask_must_fit_its_axis_though_numpy_lets_it_pass(declared):
    x, mask = T.vector(), T.tensor(shape=declared, dtype="bool")
    with pytest.raises(se.ShapeError, match="0 against 3"):
        se.function([x, mask], x[mask])(np.ones(3, "float32"), np.ones(0, bool))


@quick
@given(keys(), st.randoms(use_true_random=False))
def test_reading_setting_and_adding_are_numpys(case, randomness):
    shape, key = case
    x = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    try:
        part = x[key]
    except IndexError:
        part = None
    if part is None or any(p.dtype == bool and len(p) != n for p, n in arrays_and_sizes(x, key)):
        with pytest.raises(se.ShapeError):
            evaluate(lambda x, key: x[key], x, key, randomness)
        return
    if not part.size and has_bad_position(x, key):
        return
    new = 100 + np.arange(part.size).reshape(part.shape)
    written, added = x.copy(), x.copy()
    written[key] = new
    np.add.at(added.reshape(-1), np.ravel(part), new.ravel())

    def build(x, key):
        return [x[key], T.set_subtensor(x[key], new), T.inc_subtensor(x[key], new)]

    assert_same(evaluate(build, x, key, randomness), [part, written, added])


def test_every_slice_of_a_short_vector(device):
    x, (start, stop, step) = T.lvector(), (T.lscalar() for _ in range(3))
    parts = [x[start:stop:step], x[start::step], x[:stop:step], x[start:stop]]
    f = se.function([x, start, stop, step], [*parts, T.inc_subtensor(parts[0], 10)])
    bounds = [-9, -4, -1, 0, 1, 4]
    for xs in (np.arange(4), np.arange(0)):
        for a, b, c in ((a, b, c) for a in bounds for b in bounds for c in (1, 3, -1, -2)):
            added = xs.copy()
            added[a:b:c] += 10
            assert_same(f(xs, a, b, c), [xs[a:b:c], xs[a::c], xs[:b:c], xs[a:b], added])


@pytest.mark.parametrize(
    "key",
    [
        np.s_[1],
        np.s_[::-2, None, 1:],
        np.s_[[0, 2, 0]],
        np.s_[[0, 0], 1:, [1, 1]],
        np.s_[..., [[1], [-1]]],
        np.s_[1:, [True, False, True], 0],
    ],
    ids=str,
)
def test_gradient(key):
    [x] = draw(1, (3, 3, 2))
    [new] = draw(2, x[key].shape)

    def build(x, new, number):
        return [x[key], *(f(x[key], y) for f in (T.set_subtensor, T.inc_subtensor) for y in (new, number))]

    check_gradient(build, x, new, np.float64(0.3))


def test_writing_through_a_computed_mask():
    def build(x):
        return [T.set_subtensor(x[x < 0], 0), T.inc_subtensor(x[x > 0], x[x > 0])]

    [x] = draw(3, (3, 4))
    assert_same(run(build, x), [np.maximum(x, 0), np.where(x > 0, 2 * x, x)])
    check_gradient(build, x)


def test_a_mask_may_choose_a_different_number_at_each_step(device):
    [x] = draw(4, (4, 5))
    got = run(lambda x: se.map(lambda row: row[row > 0].sum(), x)[0], x)
    assert_same(got, np.maximum(x, 0).sum(1))


@pytest.mark.parametrize("index", [3, -4, np.uint64(2**64 - 1), np.array([0, 3]), np.int8([-4])])
def test_an_index_out_of_range_is_an_error(index):
    with pytest.raises(IndexError):
        run(lambda x, i: x[i], np.zeros(3), index)
    with pytest.raises(IndexError):
        run(lambda x, i: T.set_subtensor(x[i], 1), np.zeros(3), index)


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda x: x[0.5], TypeError, "an index is"),
        (lambda x: x[True], TypeError, "an index is"),
        (lambda x: x["a"], TypeError, "an index is"),
        (lambda x: x[: x.sum()], TypeError, "a bound of a slice"),
        (lambda x: x[..., ...], IndexError, "only one"),
        (lambda x: x[0, 0], se.ShapeError, "indices"),
        (lambda x: x[::0], se.ShapeError, "0"),
        (lambda x: x.__setitem__(0, 1), TypeError, "set_subtensor"),
        (lambda x: T.set_subtensor(x, 1), TypeError, "result of indexing"),
        (lambda x: T.set_subtensor(x.astype("int32")[0], 0.5), TypeError, "cast them first"),
    ],
)
def test_misuse(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse(T.vector("x"))
